"""No training example is in a validation or test split, and no split is made of documentation."""

import gzip
import hashlib

import numpy as np
import pytest

from tests.images import labelled_images, write_idx
from tests.workers.data.corpora import json_lines, load, texts, write_files
from workers.data.corpus import scored_text_source
from workers.data.images import image_source
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.parallel import translation_source
from workers.data.source import SPLITS, Request
from workers.errors import InputError
from workers.spec.settings import ImageSettings, LanguageSettings, TextTest, TranslationSettings

BYTES = ModelTokenizer(description="", separator=255, start=10)


def sentences(name, count=200):
    return [f"{name} {hashlib.sha1(f'{name}{n}'.encode()).hexdigest()}" for n in range(count)]


def book(name, count=200):
    return "".join(f"{line}\n" for line in sentences(name, count))


def for_windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


ONE, TWO, NEW = book("one"), book("two"), book("new")
CLEAN = {"01.txt": ONE, "02.txt": TWO}


def corpus(folder, files, **keys):
    write_files(folder / "set", files)
    return load(folder, "set", **keys)


def scored(folder, test, corpus="set", **keys):
    """Prepare a test alone, as for a released model or under `tests`."""
    task = LanguageSettings(corpus=corpus, test=test, **keys)
    return scored_text_source(task, Request(folder, tokenizer=BYTES))


def assert_disjoint(source):
    train, *held_out = (text.replace("|", "\n") for text in texts(source))
    for text in held_out:
        assert len(text) > 50
        assert [line for line in text.splitlines() if len(line) > 20 and line in train] == []


@pytest.mark.parametrize(
    "name",
    [
        *("README.md", "readme.txt", "README_zh.md", "LICENSE", "LICENSE-MIT", "COPYING.LESSER"),
        *("AUTHORS", "CITATION.cff", "SHA256SUMS", "books.sha256", "more/Licence.txt"),
    ],
)
def test_a_folder_is_never_tested_on_its_documentation(tmp_path, name):
    expected, files = corpus(tmp_path / "clean", CLEAN), CLEAN | {name: book("about", 10)}
    found = corpus(tmp_path, files)
    assert (found.data, load(tmp_path, "set/**").data) == (expected.data, expected.data)
    assert name.split("/")[-1] in found.notes[0]
    write_files(tmp_path, {"new.txt": NEW})
    assert texts(load(tmp_path, "new.txt", test="set"))[2] == ONE + TWO
    assert scored(tmp_path, "set", None).arrays["test"].tobytes().decode() == ONE + TWO


def test_a_hub_set_is_not_tested_on_its_licence(tmp_path):
    expected = corpus(tmp_path / "clean", CLEAN)
    write_files(tmp_path / "set", CLEAN | {"LICENSE.txt": book("about", 10)})
    assert load(tmp_path, f"hf:{tmp_path}/set", tokens=10**6).data == expected.data


def test_documentation_is_text_only_if_it_is_named(tmp_path):
    with pytest.raises(InputError, match=r"only documentation, such as README\.md"):
        corpus(tmp_path, {"README.md": ONE})
    assert "".join(texts(load(tmp_path, "set/README.md"))) == ONE
    titles = {"authors.txt": ONE, "license_to_kill.txt": TWO}
    assert "".join(texts(corpus(tmp_path / "books", titles))) == ONE + TWO


@pytest.mark.parametrize(
    "copies",
    [
        {"03.txt": ONE},
        {"02.txt.gz": gzip.compress(TWO.encode())},
        {"windows.txt": for_windows(ONE.strip())},
        {"old/01.txt": ONE, "old/02.txt": TWO},
    ],
    ids=lambda copies: next(iter(copies)),
)
def test_a_folder_with_copies_gives_the_data_of_one_without(tmp_path, copies):
    found = corpus(tmp_path, CLEAN | copies)
    assert found.data == corpus(tmp_path / "clean", CLEAN).data
    assert "copy of another file" in found.notes[0]


@pytest.mark.parametrize(
    "files",
    [
        CLEAN | {"all.txt": ONE + TWO},
        CLEAN | {"edited.txt": f"A title\n{ONE}The end\n"},
        CLEAN | {"excerpt.txt": "".join(TWO.splitlines(True)[50:70])},
        CLEAN | {"00.txt": TWO[-3000:]},
        {"01.txt": ONE + book("terms", 20), "02.txt": TWO + book("terms", 20)},
        {"01.txt": ONE[:900], "02.txt": TWO[:900], "all.txt": ONE[:900] + TWO[:900]},
    ],
    ids=["joined", "edited", "excerpt last", "excerpt first", "same ending", "tiny"],
)
def test_held_out_text_that_another_file_has_is_not_trained_on(tmp_path, files):
    assert_disjoint(corpus(tmp_path, files))


def test_copies_that_are_all_in_the_training_split_change_nothing(tmp_path):
    files = {"01.txt": ONE, "02.txt": ONE, "README.md": NEW, "z.txt": TWO}
    assert "".join(texts(corpus(tmp_path, files))) == ONE + ONE + NEW + TWO


@pytest.mark.parametrize("prefix", ["", "hf:"])
def test_a_second_copy_of_a_held_out_record_is_not_trained_on(tmp_path, prefix):
    records = [f"{line}\nand more" for line in sentences("one")]
    again = [record.replace("\n", "\r\n") for record in reversed(records)]
    write_files(tmp_path / "set", {"a.jsonl": json_lines(records), "b.jsonl": json_lines(again)})
    source = load(tmp_path, f"{prefix}{tmp_path}/set", tokens=10**6)
    assert_disjoint(source)
    assert all(line in "".join(texts(source)) for line in sentences("one"))


COPIES = {
    "crlf.txt": for_windows(ONE),
    "bom.txt": "\ufeff" + TWO,
    "tail.txt": TWO[-2001:],
    "shuffled.txt": "\n".join(sorted(sentences("one", 5))),
    "records.jsonl": json_lines(sentences("two", 30)),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_named_split_that_is_a_copy_is_refused(tmp_path, name):
    write_files(tmp_path, {name: COPIES[name]})
    for key in ("validation", "test"):
        with pytest.raises(InputError, match=f"{key}: .*{name} is also in the corpus"):
            corpus(tmp_path, CLEAN, **{key: name})
    for source in ("set", f"hf:{tmp_path}/set"):
        with pytest.raises(InputError, match=f"{name} is also in the corpus"):
            scored(tmp_path, name, source)


def test_a_part_of_a_corpus_that_is_one_line_is_refused(tmp_path):
    line = ONE.replace("\n", " ")
    write_files(tmp_path, {"a.txt": line, "b.txt": line[-900:]})
    with pytest.raises(InputError, match=r"b\.txt is also in the corpus"):
        load(tmp_path, test="b.txt")


def test_a_further_test_is_compared_in_its_own_encoding_and_field(tmp_path):
    copy = json_lines(sentences("one"), "body").encode("utf-16")
    write_files(tmp_path, {"a.jsonl": json_lines(sentences("one")), "b.jsonl": copy})
    test = TextTest(test="b.jsonl", field="body", encoding="utf-16")
    with pytest.raises(InputError, match=r"b\.jsonl is also in the corpus"):
        scored_text_source(
            LanguageSettings(corpus="a.jsonl"), Request(tmp_path, tokenizer=BYTES), test
        )


@pytest.mark.parametrize(
    ("name", "mixed", "clean"),
    [
        ("b.txt", NEW + book("two", 20) + book("end"), NEW + book("end")),
        ("b.jsonl", *map(json_lines, (sentences("one", 1) + sentences("new"), sentences("new")))),
    ],
    ids=["passage", "record"],
)
def test_a_named_split_loses_what_the_corpus_has_and_needs_no_training(
    tmp_path, name, mixed, clean
):
    write_files(tmp_path, {name: mixed, f"clean/{name}": clean})
    found, expected = (corpus(tmp_path, CLEAN, test=each) for each in (name, f"clean/{name}"))
    assert (found.data, expected.notes) == (expected.data, ())
    assert "are also in the corpus, and are left out" in found.notes[0]
    assert scored(tmp_path, name).data == scored(tmp_path, f"clean/{name}").data


def test_a_heading_that_recurs_is_no_leak(tmp_path):
    rows = {name: ["= History =", *(line * 4 for line in sentences(name, 40))] for name in "ab"}
    write_files(tmp_path, {f"{name}.jsonl": json_lines(own) for name, own in rows.items()})
    assert texts(load(tmp_path, "a.jsonl", test="b.jsonl"))[2] == "|".join([*rows["b"], ""])


def sources(folder, **splits):
    """Return the source sentences of each split of a translation task."""
    for key, text in splits.items():
        write_files(folder, {f"{key}.en": text, f"{key}.de": text.upper()})
    keys = {key: (f"{key}.en", f"{key}.de") for key in splits}
    arrays = translation_source(
        TranslationSettings(tokenizer="bytes", **keys), Request(folder)
    ).arrays
    return [arrays[f"{split}_source"].tobytes().split(b"\xff")[:-1] for split in SPLITS]


def test_a_translation_pair_is_in_one_split(tmp_path):
    train, validation, test = map(set, sources(tmp_path, corpus=ONE + ONE))
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (
        160,
        20,
        20,
        200,
    )
    test = sources(tmp_path, corpus=ONE, test=book("one", 9) + NEW)[2]
    assert test == NEW.encode().splitlines()
    for copy in (for_windows(ONE), book("one", 9)):
        with pytest.raises(InputError, match=r"test\.en is also in the corpus"):
            sources(tmp_path, corpus=ONE, test=copy)


@pytest.mark.parametrize("named", [False, True])
def test_an_image_is_in_one_split(tmp_path, named):
    images, labels = labelled_images(60)
    splits = {"train": (np.tile(images, (2, 1, 1)), np.tile(labels, 2))}
    write_idx(tmp_path / "set", **splits, **({"test": (images[:9], labels[:9])} if named else {}))
    source = image_source(ImageSettings(dataset="set"), Request(tmp_path))
    found = [{each.tobytes() for each in source.arrays["images"][source.arrays[s]]} for s in SPLITS]
    assert sum(map(len, found)) == len(set.union(*found)) == 60
    assert "copies of held-out ones" in source.notes[0]
