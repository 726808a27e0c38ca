import argparse
import gzip
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from tests.suites import cli, spawned, write_suite
from tests.support import prose
from tests.workers.data.corpora import DOCUMENTS, json_lines, load, texts
from workers.data.files import find_files
from workers.data.source import SPLITS
from workers.data.tokens import train_bpe
from workers.errors import InputError
from workers.spec.jobs import Holdout

TEXT = "naïve café\n" + prose(400)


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
    for base, name, whole in (
        (tmp_path, "my [texts]", "first\nsecond\nthird\n"),
        (folder, "**/*.txt", "first\nsecond\nthird\n"),
        (folder, "*.txt", "first\nsecond\n"),
    ):
        assert "".join(texts(load(base, name, holdout={"fraction": 0.2}))) == whole


def test_the_builtin_corpus_is_this_interpreter_s_library():
    files = find_files("builtin:python", Path())
    assert Path(argparse.__file__) in files
    assert not any("site-packages" in file.parts for file in files)
    assert len(load(Path(), "builtin:python").arrays["train"]) > 5_000_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "corpus: a.txt is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"one\ntwo\ncaf\xe9\n", r"a.txt, line 3: not utf-8 text.*`encoding`"),
        ("text".encode("utf-16-le"), "line 1: .*binary or in another encoding"),
        (b"line\n" * 50_000 + b"\xe9", "line 50001: not utf-8"),
        (None, "no file at"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_corpus_is_refused_with_its_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (".", {"test": "test.txt"}, r"test: .*test.txt is also in the corpus"),
        ("t*.txt", {"test": "copy.txt"}, r"test: .*copy.txt is also in the corpus"),
        ("t*.txt", {"validation": "copy.txt"}, r"validation: .*copy.txt is also in the corpus"),
        ("train.txt", {"test": "z.gz"}, r"test: .*z.gz is also in the corpus"),
        ("train.txt", {"validation": "copy.txt", "test": "test.txt"}, "also in `validation`"),
        ("hf:a/b", {"test": "hf:a/b#train"}, "test: hf:a/b#train is also in the corpus"),
        ("hf:a/b", {"validation": "hf:a/b#test", "test": "hf:a/b"}, "also in `validation`"),
    ],
)
def test_text_in_two_splits_is_refused_under_any_name(tmp_path, source, keys, message):
    for name, text in {"train.txt": TEXT.upper(), "test.txt": TEXT, "copy.txt": TEXT}.items():
        (tmp_path / name).write_text(text, "utf-8")
    if "z.gz" in keys.values():
        (tmp_path / "z.gz").write_bytes(gzip.compress(TEXT.upper().encode()))
    with pytest.raises(InputError, match=message):
        load(tmp_path, source, **keys)


def test_splits_may_each_have_an_empty_file_and_files_of_one_size(tmp_path):
    for split in SPLITS:
        (tmp_path / split).mkdir()
        (tmp_path / split / "__init__.py").touch()
        (tmp_path / split / "a.py").write_text(split[:4])
    source = load(tmp_path, "train", validation="validation", test="test")
    assert texts(source) == ["trai", "vali", "test"]


def test_documents_are_packed_and_split_whole(tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines(), "utf-8")
    source = load(tmp_path, "a.jsonl")
    parts = DOCUMENTS[4:], DOCUMENTS[2:4], DOCUMENTS[:2]
    assert texts(source) == ["".join(f"{each}|" for each in part) for part in parts]
    assert source.arrays["text_bytes"].tolist() == [len("".join(p).encode()) for p in parts]


def test_every_way_to_save_the_same_documents_gives_the_same_data(tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines(), "utf-8")
    (tmp_path / "b.JSONL").write_text(f"\n{json_lines()}\n ", "utf-8-sig", newline="\r\n")
    (tmp_path / "c.json.gz").write_bytes(gzip.compress(json_lines().rstrip().encode()))
    (tmp_path / "hub").mkdir()
    pq.write_table(pa.table({"body": DOCUMENTS}), tmp_path / "hub/train.parquet", row_group_size=7)
    others = [
        load(tmp_path, "b.JSONL"),
        load(tmp_path, "c.json.gz"),
        load(tmp_path, "hub", field="body"),
        load(tmp_path, f"hf:{tmp_path / 'hub'}", field="body", tokens=10**6),
    ]
    assert {each.data for each in others} == {load(tmp_path, "a.jsonl").data}


def test_a_stream_stops_at_the_budget_and_keeps_its_test_split(tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/train.jsonl").write_text(json_lines(), "utf-8")
    short, long = (load(tmp_path, f"hf:{tmp_path}/hub", tokens=n) for n in (33, 67))
    assert [len(each.arrays["train"]) for each in (short, long)] == [34, 68]
    assert texts(short)[1:] == texts(long)[1:]
    with pytest.raises(InputError, match=r'no split "test".*#train'):
        load(tmp_path, f"hf:{tmp_path}/hub", tokens=9, test=f"hf:{tmp_path}/hub")


def test_long_text_is_tokenised_as_in_one_piece_and_nothing_in_it_is_a_command(tmp_path):
    tokenizer = tokenizers.Tokenizer.from_str(train_bpe([TEXT], 300).description)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    text = prose(60_000)
    expected = tokenizer.encode(text).ids
    tokenizer.enable_truncation(16)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.txt").write_text("a </s> b")
    source = load(tmp_path, "b.txt", tokenizer="tokenizer.json", test="a.txt")
    assert source.arrays["test"].tolist() == expected
    assert source.arrays["text_bytes"][2] == len(text)
    assert tokenizer.token_to_id("</s>") not in source.arrays["train"]
    assert (source.data.vocab, source.notes) == (300, ())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', r"a.jsonl, line 2: not JSON.* at: column 10"),
        (
            "a.jsonl",
            b'{"text": "a"}\n\n{"body": "b"}',
            r'line 3: no field "text"; set `field`.*body',
        ),
        ("a.jsonl", b'{"text": 7}', r'line 1: "text" is 7, not text'),
        ("a.jsonl", b'{"text": "\\ud83d"}', r"line 1: .*surrogate"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', r"line 2: not utf-8.*`encoding`"),
        ("a.jsonl", b'{"text": "only one"}', "leaves no text for the train split"),
        ("a.jsonl", b'[{"text": "a"}]', "one whole JSON object on each line"),
        ("a.jsonl", b'{"text": null}', "a.jsonl is empty"),
        ("a.json", b'[{"text": "a"},\n{"text": "b', r"a.json: not JSON .*line 2"),
        ("a.json", b'[{"text": "a"}, 3]', "a.json, item 2: not a JSON object"),
        ("a.csv", b'id,text\n0,a\n1,"open\n2,b\n', "a.csv, line 3: a quote is out of place"),
        ("a.tsv", b'id\ttext\n0\t"Hi," he said\n', "a.tsv, line 2: a quote is out of place"),
        ("a.csv", b'id,text\n0,"a\nb"\n1,c, d\n', "line 4: the header has 2 cells, but .* 3"),
        ("a.tsv", b"text\tid\na\nb\t0\n", "line 2: the header has 2 cells, but .* 1"),
        ("a.csv", b"id,body\n0,a\n", 'no header with a column "text".*id,body'),
        ("a.csv", b"id,type,body\n" + b'0,text,"a, b"\n' * 40, "no header with a .*id,type,body"),
        ("a.tsv", b"\ttype\tbody\n" + b"0\tText\ta\n" * 40, 'no header with a column "text"'),
        ("a.csv", b"Speeches,\nid,text\n0,a\n", "line 1: .*'Speeches,'; delete any title"),
        ("a.json", b'{\n"text": "a"\n}\n{\n"text": "b"\n}', "Extra data.*object on each line"),
        ("a.csv", b"text,text\na,b\n", 'two columns are named "text"'),
        ("a.arrow", b"ARROW1 and no more", "not a complete Arrow file"),
        ("a.xlsx", b"PK\3\4\0", 'is a spreadsheet; save it as "CSV UTF-8"'),
        ("a.tar.gz", gzip.compress(b"a.txt\0", mtime=0), "is an archive; unpack it"),
        ("a.txt.gz", gzip.compress(prose().encode(), mtime=0)[:-30], "not a complete gzip file"),
        ("a.parquet", b"PAR1 and no more", "not a complete Parquet file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_records_are_refused_by_line_and_leave_no_cache(
    tmp_path, monkeypatch, name, content, message
):
    monkeypatch.setenv("QKVBENCH_DATA", str(tmp_path / "cache"))
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path, name)
    assert [path for path in tmp_path.glob("cache/*/*") if path.suffix != ".lock"] == []


def test_data_is_prepared_once_also_by_several_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("QKVBENCH_DATA", str(tmp_path / "cache"))
    (tmp_path / "a.txt").write_text(prose(50_000))
    with ThreadPoolExecutor(4) as pool:
        assert len({each.data for each in pool.map(load, [tmp_path] * 4)}) == 1
    (folder,) = (path for path in tmp_path.glob("cache/*/*") if path.is_dir())
    written = (folder / "train").stat().st_mtime_ns
    assert load(tmp_path).arrays.folder == folder
    assert (folder / "train").stat().st_mtime_ns == written


@pytest.mark.parametrize(
    "task", ["{corpus: 'hf:some/corpus'}", "{corpus: corpus.txt, tokenizer: a/b}"]
)
def test_an_unreachable_hub_fails_once_and_plan_never_asks_it(tmp_path, monkeypatch, task):
    suite, db = write_suite(tmp_path, tasks=f"{{text: {task}}}"), tmp_path / "r.db"
    with socket.socket() as ours:  # bound, so nobody else's, but not listening
        ours.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{ours.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE")
        done = spawned("run", suite, "--in-process", "--db", db)
    assert (done.status, done.err.count("from the hub"), "Retry" in done.err) == (2, 1, False)
    assert not db.exists()
    rows = cli("plan", suite, "--db", db, "--format", "json").rows()
    assert all(row["jobs_left"] == row["jobs"] > 0 for row in rows)  # there is no store yet
    assert (rows[0]["parameters"] == "unknown") == ("tokenizer" in task)


def test_an_entry_that_the_released_version_prepared_is_not_served(tmp_path, monkeypatch):
    """That version could give the same key to arrays that leaked."""
    monkeypatch.setenv("QKVBENCH_DATA", str(tmp_path / "first"))
    (tmp_path / "a.txt").write_text("t" * 90 + "v" * 5 + "x" * 5)
    entry = load(tmp_path).arrays.folder
    (tmp_path / "old/2").mkdir(parents=True)
    (entry.rename(tmp_path / "old/2" / entry.name) / "test").write_text("t" * 5)
    monkeypatch.setenv("QKVBENCH_DATA", str(tmp_path / "old"))
    assert texts(load(tmp_path))[2] == "x" * 5
