"""The findings give only figures of the shipped store, each in its own row and column."""

import re
import shlex
from functools import cache
from pathlib import Path

import pytest

import qkvbench
from orchestrator.analysis.speed_ratio import cell_record
from orchestrator.store.example import example_store
from orchestrator.store.reader import Reader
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
        yield lines


@pytest.mark.parametrize("page", [FINDINGS, README], ids=["findings", "readme"])
def test_every_interval_is_printed(page, printed):
    assert intervals(page)
    assert [each for each in intervals(page) if f" {each} " not in "".join(printed)] == []


@cache
def compared(suite, baseline):
    return qkvbench.compare(suite, baseline=baseline, db=example_store()).to_dict("records")


@cache
def timed(suite):
    reader = Reader(example_store())
    return [cell_record(cell) for cell in (*reader.cells(suite), *reader.serving(suite))]


def figures_of(rows, labels, name, of_baseline, unit):
    """A column with its interval. The baseline's row has its own level in place of a change."""
    (row,) = (each for each in rows if all(each.get(key) == labels[key] for key in labels))
    if row["variant"] == row["baseline"]:
        name = of_baseline.get(name, name)
    return [row[key] / unit for key in (name, f"{name}_low", f"{name}_high") if key in row]


def result(name, suite, baseline=None, unit=1, **labels):
    return lambda variant, _: figures_of(
        compared(suite, baseline), labels | {"variant": variant}, name, {"change": "quality"}, unit
    )


def timing(name, suite, unit=1, **labels):
    labels, own = {"memory": None} | labels, {"speed_ratio": "tokens_per_second"}
    return lambda variant, _: figures_of(
        timed(suite), labels | {"variant": variant}, name, own, unit
    )


def queried(after, start, end):
    """Some of the figures that a query prints in the line that starts with the row's name."""

    def figures(name, printed):
        (line,) = (each for each in printed if re.match(f" {name} {after}{DECIMAL}", each))
        return list(map(float, re.findall(DECIMAL, line)))[start:end]

    return figures


def cache_share(variant, _):
    """The variant's share of MHA's cache, as 1 and a denominator."""
    bytes_of = result("cache_bytes", "study", scale="small")
    return [1, bytes_of("mha", _)[0] / bytes_of(variant, _)[0]]


def family(baseline):
    change = result("change", "study-families", baseline, task="code")
    return [
        ("Cache, KiB", result("cache_bytes", "study-families", unit=2**10, task="code")),
        (f"Perplexity against `{baseline}`, %", change),
        ("Recall, %", result("quality", "study-families", task="recall")),
    ]


def released(suite, scale, cache):
    text = {"task": "wikitext", "scale": scale}
    return [
        (cache, result("cache_bytes", suite, unit=2**20, **text)),
        ("Perplexity, %", result("change", suite, **text)),
        ("KL, nats", result("kl", suite, **text)),
    ]


def at_scale(scale):
    suite = "study-scales" if scale in ("tiny", "medium", "small-gpt2") else "study"
    return result("change", suite, scale=scale)


def convolution(tokens):
    return [
        (f"Over {tokens} tokens", at_scale(f"small-conv{tokens}")),
        ("Shift", queried(f"small to small-conv{tokens} ", 0, 3)),
    ]


MODELS = {
    "SmolLM2": ("smollm2-135m", "wikitext"),
    "Instruct": ("smollm2-135m-instruct", "conversations"),
    "Pythia": ("pythia-160m", "wikitext"),
    "Granite": ("granite-3.1-1b", "wikitext"),
}
LONG = "smollm2-135m-long", "wikitext-long"
QUESTIONS = {"SmolLM2": 11, "Instruct": 12, "Pythia": 3, "Granite": 16}


def budget(name, scale, task):
    """Pythia's weights are balanced for the engines' formats."""

    def figures(variant, _):
        balanced = scale == "pythia-160m" and not variant.startswith("fit")
        own = f"balanced-{variant}" if balanced else variant
        return result(name, "study-budgets", scale=scale, task=task)(own, _)

    return figures


def per_cent_of_cache(scale, task):
    bytes_of = budget("cache_bytes", scale, task)
    return lambda variant, _: [100 * bytes_of(variant, _)[0] / bytes_of("released", _)[0]]


def answers(scale, task, questions):
    def figures(variant, _):
        assert budget("retrieval_questions", scale, f"{task}/find")(variant, _) == [questions]
        return [budget("quality", scale, f"{task}/find")(variant, _)[0] * questions / 100]

    return figures


def predicted(variant, printed):
    return queried("", 0, 3)(f"{variant}:", printed)


def rounded(form):
    return lambda design, _: result("change", "study-rounding")(f"{design}-{form}", _)


# For each table of figures, the heading of each column and where its figures come from.
TABLES = [
    [
        ("Budget", None),
        ("Engine", None),
        ("Cache, %", per_cent_of_cache(*MODELS["SmolLM2"])),
        *((name, budget("kl", *place)) for name, place in MODELS.items()),
    ],
    [(name, budget("change", *place)) for name, place in MODELS.items()],
    [(f"{name}, of {n}", answers(*MODELS[name], n)) for name, n in QUESTIONS.items()],
    [
        ("Cache, %", per_cent_of_cache(*LONG)),
        ("KL, nats", budget("kl", *LONG)),
        ("Perplexity, %", budget("change", *LONG)),
        ("Answers, of 11", answers(*LONG, 11)),
    ],
    [
        ("Cache", cache_share),
        *((f"`{scale}`", at_scale(scale)) for scale in ("tiny", "small", "medium", "small-gpt2")),
    ],
    [
        ("Predicted", predicted),
        ("Measured", result("change", "study-larger")),
        ("Prediction", None),
    ],
    [(f"In `{form}`", rounded(form)) for form in ("int8", "int4", "fit2")],
    [("No convolution", at_scale("small")), *convolution(2), *convolution(4)],
    [
        ("K and V", queried("", 0, 1)),
        ("Q and K", queried("", 1, 2)),
        ("Q and V", queried("", 2, 3)),
        ("K and V, untrained", queried("", 3, 4)),
        ("K and V, less Q and K", queried("", 4, 7)),
    ],
    [
        ("`sort`, width 32", result("change", "study-encoders", task="sort", scale="lists")),
        ("`sort`, width 64", result("change", "study-encoders", task="sort", scale="lists-wider")),
        ("Fashion-MNIST", result("change", "study-encoders", task="fashion")),
    ],
    family("gqa-2"),
    family("mqa"),
    [
        *released("study-released", "smollm2-135m", "Cache, MiB"),
        (
            "Pass key, %",
            result("quality", "study-released", task="wikitext/pass-key", scale="smollm2-135m"),
        ),
        ("Speed", timing("speed_ratio", "study-released", batch=8)),
    ],
    released("study-released-360m", "smollm2-360m", "Cache, MiB, of 40"),
    [
        ("Cache of a sequence, MiB", timing("cache_bytes", "study-speed", 2**20, batch=1)),
        ("Batch 1", timing("speed_ratio", "study-speed", batch=1)),
        ("Batch 8", timing("speed_ratio", "study-speed", batch=8)),
        ("At equal memory", timing("speed_ratio", "study-speed", memory=2**30)),
        ("Sequences", timing("batch", "study-speed", memory=2**30)),
    ],
]


def misplaced(page, printed):
    """Yield the cells whose figures are not those of their row and column, as they are rounded."""
    sources = {tuple(heading for heading, _ in columns): columns for columns in TABLES}
    for table in re.findall(r"(?m)(?:^\|.*\n)+", page):
        (_, *headings), _, *rows = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        if not (rows[0][0].startswith("`") or tuple(headings) in sources):
            continue  # advice, claims or settings
        columns = sources.pop(tuple(headings))
        for name, *cells in (row for row in rows if not row[0].startswith("The paper")):
            for (heading, source), cell in zip(columns, cells, strict=True):
                shown = re.findall(r"[-+]?\d+\.?\d*", plain(cell))
                stored = source(name.strip("`"), printed) if shown and source else []
                digits = (len(each.partition(".")[2]) for each in shown)
                if list(map(float, shown)) != list(map(round, stored, digits)):
                    yield name, heading, cell, stored
    assert not sources, "a table is missing"


def test_every_figure_of_a_table_stands_in_its_own_row_and_column(printed):
    assert list(misplaced(FINDINGS, printed)) == []


def test_two_neighbouring_figures_that_change_places_are_noticed(printed):
    rows = re.findall(r"(?m)^\| `(?:q-k=v|int4|mla-24|fit3-echo-\d+)` \|.*", FINDINGS)
    assert len(rows) > 12
    for row in rows:
        cells = row.split("|")
        for n in range(2, len(cells) - 2):
            if cells[n] == cells[n + 1] or not re.search(r"\d", cells[n] + cells[n + 1]):
                continue  # equal figures, or two labels
            swapped = "|".join([*cells[:n], cells[n + 1], cells[n], *cells[n + 2 :]])
            assert any(misplaced(FINDINGS.replace(row, swapped), printed)), swapped
