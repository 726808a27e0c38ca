import argparse
from pathlib import Path

import pytest

from tests.support import prose
from workers.errors import InputError
from workers.spec.jobs import Holdout
from workers.tasks import corpus as corpus_module
from workers.tasks.corpus import find_files, load_corpus

TEXT = "naïve café\n" + prose(400)


def load(folder, source="a.txt", holdout=None, encoding="utf-8", **splits):
    return load_corpus({"corpus": source, **splits}, folder, holdout or Holdout(), encoding)


def texts(corpus):
    return [
        part.tokens.tobytes().decode() for part in (corpus.train, corpus.validation, corpus.test)
    ]


def test_the_end_is_held_out_five_per_cent_each_up_to_the_cap(tmp_path):
    (tmp_path / "a.txt").write_text("t" * 900 + "v" * 50 + "x" * 50)
    assert texts(load(tmp_path)) == ["t" * 900, "v" * 50, "x" * 50]
    assert texts(load(tmp_path, holdout=Holdout(max_bytes=20)))[1:] == ["x" * 20, "x" * 20]


def test_a_split_never_cuts_a_character(tmp_path):
    (tmp_path / "a.txt").write_text("😀" * 103, "utf-8")
    assert "".join(texts(load(tmp_path))) == "😀" * 103


def test_a_given_split_is_not_held_out(tmp_path):
    (tmp_path / "a.txt").write_text("t" * 95 + "v" * 5)
    (tmp_path / "b.txt").write_text("test")
    assert texts(load(tmp_path, test="b.txt")) == ["t" * 95, "v" * 5, "test"]


@pytest.mark.parametrize(
    ("newline", "saved_as", "read_as"),
    [
        ("\r\n", "utf-8", "utf-8"),
        ("\r", "utf-8", "utf-8"),
        ("\r\n", "utf-8-sig", "utf-8"),
        ("\r\n", "utf-16", "utf-16"),
        ("\n", "cp1252", "cp1252"),
    ],
)
def test_line_ends_and_byte_order_marks_change_nothing(tmp_path, newline, saved_as, read_as):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    (tmp_path / "b.txt").write_text(TEXT, saved_as, newline=newline)
    assert load(tmp_path, "b.txt", encoding=read_as).data == load(tmp_path).data


def test_a_folder_and_a_glob_give_their_files_in_order_without_hidden_ones(tmp_path):
    folder = tmp_path / "my [texts]"
    files = {
        "b.txt": "second\n",
        "a.txt": "\ufefffirst",
        "sub/c.txt": "\ufeffthird\n",
        ".git/x": "\0",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text, "utf-8")
    assert "".join(texts(load(tmp_path, "my [texts]"))) == "first\nsecond\nthird\n"
    assert "".join(texts(load(folder, "**/*.txt"))) == "first\nsecond\nthird\n"
    assert "".join(texts(load(folder, "*.txt"))) == "first\nsecond\n"


def test_the_builtin_corpus_is_this_interpreter_s_library():
    files = find_files("builtin:python", Path())
    assert Path(argparse.__file__) in files
    assert not any("site-packages" in file.parts for file in files)
    assert len(load(Path(), "builtin:python").train.tokens) > 5_000_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "corpus: a.txt is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"one\ntwo\ncaf\xe9\n", r"a.txt, line 3: not utf-8 text.*`encoding`"),
        ("text".encode("utf-16-le"), "binary or UTF-16"),
        (None, "no file at"),
    ],
)
def test_a_bad_corpus_is_refused_with_its_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_a_test_file_inside_the_corpus_is_refused(tmp_path):
    for name in ("train.txt", "test.txt"):
        (tmp_path / name).write_text(TEXT, "utf-8")
    with pytest.raises(InputError, match=r"test: .*test.txt is also in the corpus"):
        load(tmp_path, ".", test="test.txt")


def test_a_corpus_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "MAX_CORPUS_BYTES", 10)
    (tmp_path / "a.txt").write_text("x" * 11)
    with pytest.raises(InputError, match="11 bytes, over 10"):
        load(tmp_path)
