"""The first walk-through, from its suite to a two-column paper. Only its training is shorter."""

import re
import shlex
import subprocess
from pathlib import Path

from tests.orchestrator.latex.papers import faults
from tests.suites import cli, rows_of

PAGE = (Path(__file__).parents[1] / "docs" / "walkthroughs.md").read_text("utf-8")
SHORTER = "--in-process --set train.steps=2 --set train.lr=0.01 --set seeds=[0,1,2]".split()
SHORTER += ["--set", "tasks.code.holdout.max_bytes=2048"]


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGE.split("\n## ")[1], re.DOTALL)


def test_it_ends_in_a_paper_with_its_table_and_figure_and_no_overfull_box(
    tmp_path, monkeypatch, program
):
    monkeypatch.chdir(tmp_path)
    for name, language in (("mine.yaml", "yaml"), ("paper.tex", "latex")):
        Path(name).write_text(*blocks(language), "utf-8")
    *commands, (_, *source) = map(shlex.split, "".join(blocks("sh")).splitlines())
    for _, *words in commands:
        target = words[-1] if ">" in words else None
        done = cli(*(words[:-2] if target else words), *(SHORTER if words[0] == "run" else ()))
        assert done.status == 0, done.err
        if target:
            Path(target).write_text(done.out, "ascii")
    sql = "SELECT cache_bytes, matched FROM comparisons"
    assert rows_of("results/results.db", sql) == [(16384, "none"), (16384, "latent: 56")]

    pdflatex = [program("pdflatex"), "-halt-on-error", "-interaction=nonstopmode"]
    done = subprocess.run([*pdflatex, *source], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    log = Path("paper.log").read_text(errors="replace")
    assert (faults(log), "paper.pdf (1 page" in log) == ([], True)
    assert re.findall(r"newlabel\{(\w+):", Path("paper.aux").read_text()) == ["tab", "fig"]
    # The figure was laid out for a column, so LaTeX does not shrink its type.
    natural = re.search(r"id=\d+, ([\d.]+)pt x", log.replace("\n", ""))
    requested = re.search(r"Requested size: ([\d.]+)pt", log)
    assert 1 <= float(requested[1]) / float(natural[1]) < 1.1
