"""The manual's page for Python: its examples run, and it has every public name."""

import inspect
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest

import qkvbench

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text("utf-8")


@pytest.mark.slow
def test_the_examples_run_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall("```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert list(names["runs"].status) == ["done"] * 4
    assert list(names["table"].matched) == ["none", "latent: 56"]
    assert names["tokens"].shape[1] > names["prompt"].shape[1]


def test_every_public_name_is_listed_described_and_has_help():
    assert {"run", "compare", "Cache", "CacheFormat", "Eviction"} < set(dir(qkvbench))
    shown = pydoc.render_doc(qkvbench, renderer=pydoc.plaintext)
    for name in dir(qkvbench):
        assert re.search(f"`{name}[`(]", PAGE), name
        assert inspect.getdoc(getattr(qkvbench, name)), name
        assert re.search(rf"^    (class )?{name}\(", shown, re.MULTILINE), name


def test_listing_the_names_and_reading_results_import_nothing_heavy():
    script = """
import sys, qkvbench
assert "run" in dir(qkvbench) and not {"pandas", "pydantic"} & set(sys.modules)
help(qkvbench.compare)
assert not {"torch", "ray", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
