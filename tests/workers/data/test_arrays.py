import os
import shutil

import pytest

from tests.support import prose
from tests.workers.data.corpora import load, texts
from workers.data.arrays import is_prepared, publishing
from workers.errors import InputError

DAMAGE = {"lost": os.unlink, "cut": lambda path: os.truncate(path, path.stat().st_size // 2)}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("QKVBENCH_DATA", str(tmp_path / "cache"))
    (tmp_path / "a.txt").write_text(prose(500))
    return load(tmp_path)


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_entry_with_any_damaged_file_is_prepared_again(tmp_path, source, damage):
    files = {path: path.read_bytes() for path in source.arrays.folder.iterdir()}
    for path in files:
        DAMAGE[damage](path)
        assert "".join(texts(load(tmp_path))) == prose(500)
        assert {each: each.read_bytes() for each in files} == files


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_while_in_use_is_named_and_a_copy_of_it_is_not_trusted(source, damage):
    DAMAGE[damage](source.arrays.folder / "train")
    with pytest.raises(InputError, match="run the command again"):
        source.arrays["train"]
    with publishing("copy") as folder:  # as a cluster's node receives an entry
        shutil.copytree(source.arrays.folder, folder, dirs_exist_ok=True)
    assert not is_prepared("copy")
