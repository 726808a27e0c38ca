"""A plug-in's own modules belong to it, and a store's plug-in is run only on the user's word."""

import json
import pickle
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

import qkvbench
from orchestrator.driver import bundle
from orchestrator.driver.options import Options
from orchestrator.resolution.validation import check_variants
from orchestrator.suite.loading import load_suite
from tests.suites import cli, run_here, select, write_suite
from tests.support import model_spec
from workers.spec.base import digest
from workers.spec.model import ModelSpec

SHAPE = model_spec("mha").shape
MEAN = (Path(__file__).parents[2] / "released" / "inputs" / "running_mean.py").read_text()
KEYS = {"plugins": "[mine/mean.py]", "variants": "[running-mean]", "seeds": "0"}
# How the plug-in gets its `value`, and the modules that this needs. The last of them has the 7.
IMPORTS = {
    "plain": ("import helper; value = helper.X", {"helper.py": "X = 7"}),
    "from": ("from helper import X as value", {"helper.py": "X = 7"}),
    "relative": ("from .helper import X as value", {"helper.py": "X = 7"}),
    "through another": (
        "from helper import X as value",
        {"helper.py": "from deep import *", "deep.py": "import helper\nX = 7"},
    ),
    "package": (
        "import math, ops.a; value = ops.a.X",
        {"ops/__init__.py": "", "ops/a.py": "from .sub.b import X", "ops/sub/b.py": "X = 7"},
    ),
    "parent": (
        "import ops.sub.a as a; value = a.b.X",
        {"ops/sub/a.py": "from .. import b", "ops/b.py": "X = 7"},
    ),
    "all": (
        "from helper import a; value = a.X",
        {
            "helper.py": "from ops import *",
            "ops/__init__.py": "__all__ = ['a']",
            "ops/a.py": "X = 7",
        },
    ),
    "by the built-in": ("__import__('os'); value = __import__('ops.a').a.X", {"ops/a.py": "X = 7"}),
    "by name": (
        "import importlib; value = importlib.import_module('helper').X",
        {"helper.py": "X = 7"},
    ),
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def plugin(statement, kind="running-mean"):
    """Return a plug-in whose `mixing_macs` is the `value` that the statement sets."""
    source = MEAN.replace("return 3 * shape.width", f"{statement}; return value")
    return source.replace("running-mean", kind)


def resolved(file, kind="running-mean"):
    return check_variants(file)[0].resolve(kind, SHAPE).model


def model_in(folder):
    return resolved(load_suite(write_suite(folder, **KEYS)))


def value(model):
    return model.mixers[0].mixing_macs(SHAPE, 1)


@pytest.mark.parametrize("form", IMPORTS)
def test_an_own_module_is_hashed_and_travels_in_the_spec_and_the_bundle(tmp_path, form):
    (statement, modules), folder = IMPORTS[form], tmp_path / "mine"
    write(folder, modules | {"mean.py": plugin(statement), "unused.py": "X = 1"})
    first = model_in(tmp_path)
    write(folder, {"unused.py": "X = 2"})
    assert digest(model_in(tmp_path)) == digest(first)
    last = [*modules][-1]
    write(folder, {last: modules[last].replace("7", "8")})
    second = model_in(tmp_path)
    assert digest(second) != digest(first)
    bundle.write_bundle(load_suite(tmp_path / "suite.yaml"), Options("r.db"), tmp_path / "b.zip")
    shutil.rmtree(folder)
    assert (value(first), value(second)) == (7, 8)
    with zipfile.ZipFile(tmp_path / "b.zip") as packed:
        packed.extractall(tmp_path / "head", [x for x in packed.namelist() if "workers/" not in x])
    assert digest(resolved(bundle.open_bundle(tmp_path / "head")[0])) == digest(second)


def test_an_edited_module_runs_the_job_again_with_another_result(tmp_path, monkeypatch):
    source = "from gain import gain\n" + MEAN.replace("softmax(0)", "softmax(0) * gain()")
    write(tmp_path / "mine", {"mean.py": source, "gain.py": "def gain(): return 1"})
    monkeypatch.syspath_prepend(tmp_path / "mine")
    assert run_here(tmp_path, **KEYS).status == 0
    assert "Ran 0 of 1" in run_here(tmp_path, **KEYS).err
    write(tmp_path / "mine", {"gain.py": "def gain(): return 9"})
    assert "Ran 1 of 1" in run_here(tmp_path, **KEYS).err
    assert len(set(select(tmp_path, "SELECT loss FROM results_history"))) == 2


def test_a_worker_runs_the_modules_of_the_job_and_not_those_of_its_own_folder(tmp_path):
    write(tmp_path / "mine", {"mean.py": plugin(IMPORTS["plain"][0]), "helper.py": "X = 7"})
    job = pickle.dumps(model_in(tmp_path))
    write(tmp_path, {"helper.py": "X = 0"})
    work = "import pickle, sys; print(pickle.load(sys.stdin.buffer).mixers[0].mixing_macs(0, 0))"
    done = subprocess.run(
        [sys.executable, "-c", work], input=job, cwd=tmp_path, capture_output=True
    )
    assert done.stdout == b"7\n", done.stderr


def test_two_plugins_each_have_their_own_module_of_one_name(tmp_path):
    for kind, number in ("a", 1), ("b", 2):
        files = {"mean.py": plugin(IMPORTS["plain"][0], kind), "helper.py": f"X = {number}"}
        write(tmp_path / kind, files)
    file = load_suite(write_suite(tmp_path, plugins="[a/mean.py, b/mean.py]", variants="[a, b]"))
    assert [value(resolved(file, kind)) for kind in "ab"] == [1, 2]
    assert "helper" not in sys.modules


@pytest.mark.parametrize(("root", "name"), [("mine/lib", "below"), (".", "mine.lib.below")])
def test_a_module_in_the_folder_is_its_own_by_any_route(tmp_path, monkeypatch, root, name):
    monkeypatch.setattr(sys, "path", [*sys.path])
    start = f"import sys; sys.path.insert(0, {str(tmp_path / root)!r})\n"
    source = start + plugin(f"from {name} import X as value")
    for number in (7, 8):
        write(tmp_path / "mine", {"mean.py": source, "lib/below.py": f"X = {number}"})
        assert value(model_in(tmp_path)) == number


def test_a_plugin_with_no_module_of_its_own_has_the_hash_that_it_always_had(tmp_path):
    """Files that only share a name with the libraries that it imports are none of its own."""
    shadows = dict.fromkeys(["math.py", "torch/nn.py", "qkvbench/__init__.py"], "1 / 0")
    source = f"import math, numpy, torch.nn\n{MEAN}"
    write(tmp_path, shadows | {"numpy.py": source})
    file = load_suite(write_suite(tmp_path, **KEYS | {"plugins": "[numpy.py]"}))
    settings = '{"kind":"running-mean"}'
    released = {"kind": "plugin", "name": "running-mean", "source": source, "settings": settings}
    assert digest(resolved(file).mixers[0]) == digest(released)


@pytest.mark.parametrize(
    ("start", "files", "words"),
    [
        ("import helper", {"helper.py": "\n1 / 0"}, "helper.py, line 2: ZeroDivisionError"),
        ("import ops.a", {"ops/a.py": "\n\ndef"}, "ops/a.py, line 3: SyntaxError"),
        ("import fast", {f"fast{EXTENSION_SUFFIXES[0]}": ""}, "is compiled"),
        ("import importlib; importlib.import_module('hel' + 'per')", {}, "name is computed"),
    ],
)
def test_a_module_that_cannot_be_used_is_named(tmp_path, start, files, words):
    write(tmp_path / "mine", files | {"mean.py": f"{start}\n{MEAN}"})
    with pytest.raises(qkvbench.InputError, match=words):
        model_in(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write(folder / "mine", {"mean.py": f"import helper\n{MEAN}", "helper.py": "X = 1"})
    assert run_here(folder, **KEYS).status == 0
    shutil.rmtree(folder / "mine")
    return folder


def test_the_users_own_plugin_loads_unasked_and_a_colleague_is_asked(
    trained, tmp_path, monkeypatch
):
    (run_id,), db = select(trained, "SELECT run_id FROM results"), trained / "r.db"
    expected = qkvbench.load(run_id, db=db).generate("a", 4)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert qkvbench.load(run_id, db=db, trust_code=True).generate("a", 4) == expected
    with pytest.raises(qkvbench.InputError, match="trust_code=True"):
        qkvbench.load(run_id, db=db)


@pytest.mark.parametrize("part", ["import helper", "X = 1"])
def test_nothing_runs_a_stores_changed_code_without_the_users_word(
    trained, tmp_path, new_store, part
):
    """The file is the user's own store in all but one line, of the plug-in or of its module."""
    theirs, mark, db = tmp_path / "theirs.db", tmp_path / "ran", new_store()
    assert cli("export", theirs, "--db", trained / "r.db").status == 0
    with closing(sqlite3.connect(theirs)) as store, store:
        payload = f"{part}; open('{mark}', 'w').close()"
        store.execute("UPDATE jobs SET spec = replace(spec, ?, ?)", [part, payload])
        ((run_id, spec),) = store.execute("SELECT id, spec FROM jobs")
    assert cli("import", theirs, "--db", db).status == 0
    for opened in (theirs, db):
        done = cli("generate", run_id, "a", "--db", opened)
        assert (done.status, "--trust-code" in done.err) == (2, True), done.err
    assert "cannot be saved" in cli("save", run_id, tmp_path / "out", "--db", db).err
    assert cli("plan", write_suite(tmp_path), "--db", db).status == 0
    assert cli("results", "--db", db).status == 0
    stored = pickle.loads(pickle.dumps(ModelSpec.parse(json.loads(spec)["model"])))
    with pytest.raises(qkvbench.InputError, match="comes from a store"):
        stored.cache_layout()
    assert not mark.exists()
    assert cli("generate", run_id, "a", "--max-tokens", 1, "--db", db, "--trust-code").status == 0
    assert mark.exists()
