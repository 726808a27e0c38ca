import gzip

import pytest

from tests.support import prose
from tests.workers.data.corpora import COMPRESSORS, json_lines, load, reference, texts, write_files
from workers.errors import InputError

RECORDS = json_lines().encode()
NOTES = "Some notes.\n"


@pytest.mark.parametrize("source", ["set", "set/*"])
@pytest.mark.parametrize("name", ["README.md", "LICENSE", "_SUCCESS", "dataset_infos.json"])
def test_documentation_beside_records_is_left_out_with_a_warning(tmp_path, source, name):
    write_files(tmp_path / "set", {"part-0.json.gz": gzip.compress(RECORDS), name: NOTES})
    found = load(tmp_path, source)
    assert found.data == reference(tmp_path)
    assert found.notes == (f"{tmp_path}/set/{name} is documentation, and is left out",)


@pytest.mark.parametrize(
    ("name", "content", "glob"),
    [
        ("a.json.gz", gzip.compress(RECORDS), "*.json.gz"),
        ("a.0.json", json_lines(field="body"), "*.json"),
        ("a.json", '[\n{"text": "a"}\n]', "*.json"),
        ("a.CSV", "id,text\n0,a\n", "*.CSV"),
        ("a.jsonl.zst", COMPRESSORS["zst"](RECORDS), "*.jsonl.zst"),
    ],
    ids=["c4", "other field", "list", "csv", "zst"],
)
def test_records_among_other_files_are_refused_with_a_glob(tmp_path, name, content, glob):
    write_files(tmp_path / "set", {name: content, "notes.txt": NOTES})
    with pytest.raises(InputError, match=rf"mixes records, .*{name}, .*notes\.txt") as error:
        load(tmp_path, "set")
    assert str(error.value).endswith(glob)


@pytest.mark.parametrize("content", [RECORDS, "id\ttext\n" + "0\ta\n" * 9], ids=["json", "tsv"])
def test_a_table_without_its_suffix_gets_a_warning(tmp_path, content):
    write_files(tmp_path, {"a.txt": content})
    (note,) = load(tmp_path).notes
    assert "a.txt looks like JSON or a table, but is read as plain text" in note


def test_text_files_on_the_hub_are_running_text_like_local_ones(tmp_path):
    files = {"a.txt": "\ufeffone\r\n\r\ntwo", "b.txt": prose(500)}
    write_files(tmp_path / "set", files)
    local, hub = load(tmp_path, "set"), load(tmp_path, f"hf:{tmp_path}/set", tokens=10**6)
    assert "".join(texts(hub)) == "one\n\ntwo\n" + prose(500)
    assert (hub.data, hub.arrays["start"]) == (local.data, local.arrays["start"])


def test_a_long_text_stream_holds_out_the_same_text_for_any_budget(tmp_path):
    lines = [f"{n:04}\n" for n in range(1000)]
    write_files(tmp_path, {"set/a.txt": "".join(lines)})
    holdout = {"max_bytes": 10}  # 5% of the first 41 lines is more than this.
    short, long = (load(tmp_path, f"hf:{tmp_path}/set", holdout, n) for n in (49, 10**6))
    held_out = ["0037\n0038\n", "0039\n0040\n"]
    assert texts(short) == ["".join(lines[:10]), *held_out]
    assert texts(long) == ["".join(lines[:37] + lines[41:]), *held_out]


def test_an_edit_to_a_local_folder_that_datasets_loads_is_noticed(tmp_path):
    for text in (prose(100), prose(100).upper()):
        write_files(tmp_path, {"set/a.txt": text})
        assert "".join(texts(load(tmp_path, f"hf:{tmp_path}/set", tokens=10**6))) == text
