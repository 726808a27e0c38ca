"""A paper's tables, as `pdflatex` sets them."""

import math
import re
import string

import pytest
from scipy import stats

import qkvbench
from orchestrator.latex.text import FONT_POINTS, latex_text, width
from orchestrator.store.example import example_store
from tests.orchestrator.analysis.stores import store_of
from tests.orchestrator.latex.papers import compiled
from tests.suites import cli

RELEASED = "--suite", "study-released", "--task", "wikitext", "--scale", "smollm2-135m"


@pytest.fixture
def typeset(program, tmp_path):
    return lambda body: compiled(program("pdflatex"), tmp_path, body)


def tables(*flags):
    done = cli("results", "--format", "latex", *flags)
    assert done.status == 0, done.err
    return done.out


def stored(folder, losses, **more):
    outcomes = {name: {0.01: dict(enumerate(own))} for name, own in losses.items()}
    return store_of(folder / "r.db", outcomes, **more)


def row_of(table, variant):
    (line,) = re.findall(rf"^(?:\\raggedright )?{variant} & (.*) \\\\$", table, re.MULTILINE)
    return line.split(" & ")


def test_every_table_of_the_example_fits_one_column(typeset):
    choices = [], ["--metric", "kl", *RELEASED], ["--decode"]
    body = "\\clearpage\n".join(tables("--example", *flags) for flags in choices)
    parts = body.count(r"\label") + body.count(", continued.}")  # A long table is split.
    assert body.count(r"\begin{table}") == body.count(r"\caption") == parts > 30
    assert "table*" not in body
    assert [fault for fault in typeset(body) if "multiply" not in fault] == []


def test_it_has_scipy_s_interval_with_real_minus_signs(tmp_path):
    losses = {"mha": [2.0, 2.3, 1.8], "gqa-2": [1.95, 2.24, 1.76]}
    table = tables("--db", stored(tmp_path, losses))
    ends = stats.ttest_rel(losses["gqa-2"], losses["mha"]).confidence_interval()
    change, low, high = (f"$-${-100 * math.expm1(nats):.1f}" for nats in (-0.05, *ends))
    perplexity = f"{math.exp(5.95 / 3):.3f}"
    assert row_of(table, "gqa-2") == ["1 B", perplexity, change, f"{{[}}{low}, {high}{{]}}"]
    assert r"\label{tab:s_t_x_perplexity}" in table
    query = "SELECT -0.000001 AS \"a-1\", 'from -2 (-3)' AS b"
    row = cli("query", query, "--db", tmp_path / "r.db", "--format", "latex").out
    assert "a-1 & b" in row
    assert "$-$1e$-$06 & from $-$2 ($-$3)" in row


def test_long_names_wild_figures_and_many_tables_fit_too(tmp_path, typeset):
    names = [
        "W" * 60,
        "my_own_design_with_a_latent_of_56",
        "注意" * 5,
        "[a]*\\b%\n~ & é",
        "m-" * 30,
    ]
    losses = {name: [9.0 + n, 2.0, 30.0] for n, name in enumerate(names)}
    db = stored(tmp_path, {"M" * 70: [2.0, 2.1, None]} | losses, suite="/" * 200)
    for number in range(60):  # their labels would all be equal
        stored(tmp_path, {"mha": [2.0]}, suite="é" * (number + 1))
    stored(tmp_path, {f"v{number}": [2.0] for number in range(70)}, suite="tall")
    body = tables("--db", db)
    assert (body.count(r"\label"), "1 of 3 " in body) == (62, True)
    assert [body.count(f"\nv{number} & ") for number in range(70)] == [1] * 70
    assert typeset(body) == []


def test_chosen_columns_come_in_their_order_and_span_the_page_if_they_must(typeset):
    table = tables("--example", *RELEASED, "--columns", "KL, cache")
    found = qkvbench.compare("study-released", db=example_store()).set_index(["task", "variant"])
    assert row_of(table, "mqa") == [f"{found.kl['wikitext', 'mqa'].item():.4f}", "7.5 MiB"]
    many = "cache,parameters,perplexity,change,interval,kl,kl_interval,verdict,seeds"
    wide = tables("--example", *RELEASED, "--columns", many)
    assert (wide.startswith(r"\begin{table*}"), typeset(wide)) == (True, [])
    for columns, words in (("cache,bleu", "choose from cache, "), ("kept", 'column "kept"')):
        done = cli("results", "--example", *RELEASED, "--format", "latex", "--columns", columns)
        assert (done.status, done.out, words in done.err) == (2, "", True)
    assert "add --format latex" in cli("results", "--example", "--columns", "cache").err


def test_python_gives_what_the_command_prints():
    place = {"task": "wikitext", "scale": "smollm2-135m", "db": example_store()}
    ours = qkvbench.latex("study-released", metric="KL", baseline="int8", **place)
    assert ours == tables("--example", *RELEASED, "--metric", "kl", "--baseline", "int8")
    ours = qkvbench.latex("study-released", columns=["loss", "verdict"], **place)
    assert ours == tables("--example", *RELEASED, "--columns", "loss,verdict")


def test_no_character_is_wider_in_tex_than_the_layout_assumes(tmp_path, typeset):
    characters = [*string.printable[:94], *"−Δ×≠±→µ…–—ßÆŒÅω注👩"]
    boxes = (rf"\setbox0\hbox{{{latex_text(each)}}}\typeout{{W=\the\wd0}}" for each in characters)
    typeset(rf"x\fontsize{{{FONT_POINTS}}}{{10}}\selectfont" + "\n".join(boxes))
    measured = re.findall(r"^W=([\d.]+)pt", (tmp_path / "paper.log").read_text(), re.MULTILINE)
    pairs = zip(characters, map(float, measured), strict=True)
    assert {each: points / FONT_POINTS for each, points in pairs if points > width(each)} == {}
