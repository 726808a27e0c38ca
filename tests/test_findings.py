"""The findings give only figures that their own commands print from the shipped store."""

import re
import shlex
from pathlib import Path

import pytest

from tests.suites import cli

ROOT = Path(__file__).parents[1]
FINDINGS = (ROOT / "docs/findings.md").read_text("utf-8")
README = (ROOT / "README.md").read_text("utf-8")
DECIMAL = r"[-+]?\d+\.\d+"


def plain(text):
    """Without the signs and spacing in which a page and a terminal differ."""
    return " ".join(re.sub(r"[()%×|*]|95% interval", " ", text.replace("−", "-")).split())


def intervals(page):
    return re.findall(f"{DECIMAL} {DECIMAL} to {DECIMAL}", plain(page))


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """Each line that the commands print, with a space at either end."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", FINDINGS, re.DOTALL))
    commands = map(shlex.split, re.findall(r'(?m)^qkvbench ((?:"[^"]*"|[^"\n])+)', blocks))
    lines = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QKVBENCH_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("COLUMNS", "250")
        for words in commands:
            if "--example" in words and words[0] != "report":
                done = cli(*words)
                assert done.status == 0, done.err
                lines += [f" {plain(line)} " for line in done.out.splitlines()]
    return lines


@pytest.mark.parametrize("page", [FINDINGS, README], ids=["findings", "readme"])
def test_every_interval_is_printed(page, printed):
    assert intervals(page)
    assert [each for each in intervals(page) if f" {each} " not in "".join(printed)] == []


def test_every_figure_in_a_variants_row_is_printed_for_that_variant(printed):
    rows = re.findall(r"^\| `([^`]+)` \|(.+)", FINDINGS, re.MULTILINE)
    assert rows
    for variant, row in rows:
        own = "".join(line for line in printed if f" {variant} " in line)
        figures = intervals(row) + re.findall(DECIMAL, plain(row))
        assert [each for each in figures if f" {each} " not in own] == [], variant
