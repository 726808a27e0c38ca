"""The product as a stranger gets it: in a new environment, outside the checkout, with no extras.

Each installation takes minutes, so these run only when asked for: `make install-check`.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.browser import CHROMIUM, chromium, laptop_page, serving, wait_until_drawn
from tests.released_models import make_model
from tests.support import prose

ROOT = Path(__file__).parents[1]
QUICK = "--set", "seeds=0", "--set", "train.steps=3"


def call(*command):
    return subprocess.check_output(command, text=True)


def install(programs, requirement):
    call(programs / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", requirement)


@pytest.fixture(params=["wheel", "git"])
def programs(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    call(sys.executable, "-m", "venv", "venv")
    folder, source = tmp_path / "venv" / "bin", f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        call(folder / "pip", "wheel", "--no-deps", ROOT)
        (source,) = tmp_path.glob("qkvbench-*.whl")
    install(folder, source)
    yield folder
    shutil.rmtree(folder.parent)


@pytest.mark.install
def test_a_stranger_can_run_report_shrink_and_browse(programs, program, monkeypatch):
    qkvbench = programs / "qkvbench"
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    call(qkvbench, "init")
    small = "--set", "variants=[mha, q-k=v]", "--set", "decode={contexts: 64, turns: 1}"
    assert "q-k=v" in call(qkvbench, "run", *QUICK, *small)
    assert "window-8" in call(qkvbench, "run", "recall", *QUICK, "--in-process")
    call(qkvbench, "report", "--figure-format", "pdf")
    assert "window-8" in Path("report.html").read_text("utf-8")
    assert list(Path("report-figures").glob("*.pdf"))
    assert "q-gqa-2" in call(qkvbench, "run", "quick", *QUICK, "--db", "quick.db")

    make_model(Path("model"))
    Path("text.txt").write_text(prose(9000))
    shrink = qkvbench, "shrink", "model", "--text", "text.txt", "--db"
    assert "the best is" in call(*shrink, "shrink.db")
    postgres = *shrink, "postgresql://127.0.0.1:1/none"
    refused = subprocess.run(postgres, capture_output=True, text=True, check=False)
    assert (refused.returncode, "qkvbench[postgres]" in refused.stderr) == (2, True)

    monkeypatch.setattr(sys, "executable", str(programs / "python"))
    with chromium(program(*CHROMIUM)) as browser:
        for flags, variant in ((), "mha"), (("--example",), "q-mqa"):
            with serving(*flags) as (address, _):
                page = laptop_page(browser)
                page.goto(address)
                wait_until_drawn(page)
                assert variant in page.locator(".stVegaLiteChart").first.text_content()
