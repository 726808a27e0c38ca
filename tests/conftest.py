import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.servers import Postgres

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
for name in ("QKVBENCH_DB", "QKVBENCH_STORAGE", "QKVBENCH_ADDRESS"):
    os.environ.pop(name, None)
os.environ["HF_HUB_OFFLINE"] = "1"
_EMPTY_HUB = tempfile.TemporaryDirectory()  # No test may rest on an earlier download.
os.environ["HF_HOME"] = _EMPTY_HUB.name


def pytest_make_parametrize_id(val, argname):
    """Keep a file's bytes out of a test's name.

    Archives hold the time of day, and parallel workers must all collect the same names.
    """
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that run Triton in its interpreter take the GPU if there is one, so they are marked."""
    for item in items if torch.cuda.is_available() else ():
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton":
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_data_cache(tmp_path_factory):
    os.environ["QKVBENCH_DATA"] = str(tmp_path_factory.mktemp("data"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("share"))


@pytest.fixture(scope="session")
def program():
    """Find a program, or skip. In CI nothing may be skipped for want of one."""

    def find(*names):
        path = next(filter(None, map(shutil.which, names)), None)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                f"install {names[0]} to run this"
            )
        return path

    return find


@pytest.fixture(scope="session")
def initdb(program):
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return program("PostgreSQL's server", "initdb", *debian)


@pytest.fixture(scope="session")
def postgres(initdb):
    server = Postgres(initdb)
    yield server
    server.close()


@pytest.fixture(params=["sqlite", "postgres"])
def new_store(request, tmp_path_factory):
    """Makes empty stores. A test that takes it runs on both kinds."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database
    return lambda: str(tmp_path_factory.mktemp("store") / "r.db")
