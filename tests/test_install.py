"""The product as a stranger gets it: in a new environment, outside the checkout, with no extras.

Each installation takes minutes, so these run only when asked for: `make install-check`.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.browser import CHROMIUM, chromium, laptop_page, serving, wait_until_drawn

ROOT = Path(__file__).parents[1]
QUICK = "--set", "seeds=0", "--set", "train.steps=3"


def call(*command):
    return subprocess.check_output(command, text=True)


@pytest.fixture(params=["wheel", "git"])
def programs(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    call(sys.executable, "-m", "venv", "venv")
    folder, source = tmp_path / "venv" / "bin", f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        call(folder / "pip", "wheel", "--no-deps", ROOT)
        (source,) = tmp_path.glob("qkvbench-*.whl")
    call(folder / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", source)
    yield folder
    shutil.rmtree(folder.parent)


@pytest.mark.install
def test_a_stranger_can_run_report_and_browse(programs, program, monkeypatch):
    qkvbench = programs / "qkvbench"
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    call(qkvbench, "init")
    small = "--set", "variants=[mha, q-k=v]", "--set", "decode={contexts: 64, turns: 1}"
    assert "q-k=v" in call(qkvbench, "run", *QUICK, *small)
    assert "window-8" in call(qkvbench, "run", "recall", *QUICK, "--in-process")
    call(qkvbench, "report", "--figure-format", "pdf")
    assert "window-8" in Path("report.html").read_text("utf-8")
    assert list(Path("report-figures").glob("*.pdf"))

    monkeypatch.setattr(sys, "executable", str(programs / "python"))
    with chromium(program(*CHROMIUM)) as browser:
        for flags, variant in ((), "mha"), (("--example",), "q-mqa"):
            with serving(*flags) as (address, _):
                page = laptop_page(browser)
                page.goto(address)
                wait_until_drawn(page)
                assert variant in page.locator(".stVegaLiteChart").first.text_content()
