"""A budget and the rounded costs beside it, judged only by what the table prints."""

import re
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.synthetic_store import SyntheticSuite, make_store
from orchestrator.analysis.comparison import compare
from orchestrator.analysis.cost_axes import Cost, CostAxis, cache_axis
from orchestrator.analysis.tradeoff import TradeOff
from orchestrator.store.reader import Reader
from orchestrator.suite.settings import Scale
from tests.dashboard.stores import change
from tests.orchestrator.analysis.test_comparison import runs
from workers.spec.variants import Catalogue

NAMES = "mha", "a", "b"
(COMPARISON,) = compare([run for n, name in enumerate(NAMES) for run in runs(name, [2 + n])], [])
UNITS = {
    "KiB": 2**10,
    "MiB": 2**20,
    "GiB": 2**30,
    "TiB": 2**40,
    "M": 10**6,
    "G": 10**9,
    "T": 10**12,
}
COSTS = st.sampled_from([Cost.CACHE, Cost.SPEED, Cost.PARAMETERS])
# Costs that differ in their last digits, around the places where a unit or a digit changes.
CLOSE = st.builds(
    lambda centre, steps: [centre + step for step in steps],
    st.sampled_from([2**20, 2**25, 2**30, 10**6, 10**9, 2**41]) | st.integers(10**4, 10**13),
    st.lists(st.integers(-9, 9) | st.integers(-9000, 9000), min_size=3, max_size=3),
)


def within(budget, costs, cost=Cost.CACHE):
    costs = [each / 10_007 if cost.is_speed else each for each in costs]
    axis = CostAxis(cost, dict(zip(NAMES, costs, strict=True)), "", "", 1)
    return TradeOff.within(COMPARISON, axis, budget)


def value(printed):
    number, unit = re.match(r"([\d,.]+) ?([A-Za-z]*)", printed).groups()
    return Fraction(number.replace(",", "")) * UNITS.get(unit, 1)


@settings(max_examples=50)
@given(CLOSE, COSTS, st.sampled_from(["", "100%"]))
def test_a_cost_that_is_typed_as_printed_is_within_the_budget(costs, cost, earlier):
    for row in within(earlier, costs, cost).rows:
        assert within(row[cost], costs, cost).fits(row["variant"])


@settings(max_examples=100)
@given(CLOSE, COSTS, st.sampled_from(["100%", "100.0%", "99.99%", "copied"]))
def test_a_printed_cost_is_outside_the_printed_budget_exactly_if_the_table_says_so(
    costs, cost, budget
):
    if budget == "copied":
        budget = within("", costs, cost).rows[0][cost]
    found = within(budget, costs, cost)
    limit = value(re.search(r"(?:[Ww]ithin|[Aa]t) (\d.*)", found.headline)[1])
    for row in found.rows:
        is_outside = value(row[cost]) < limit if cost.is_speed else value(row[cost]) > limit
        assert is_outside == ("outside the budget" in row["place"])


@pytest.mark.parametrize(
    ("budget", "fitting"),
    [
        ("7.031 MiB", ["a"]),  # a has 7.03125 MiB
        ("7.031mib", ["a"]),
        ("7.03 MiB", []),
        ("7,372,799 B", []),
        ("28.1%", ["a"]),  # and 28.125%
        ("28%", []),
        ("50%", ["a"]),  # b has a byte more than a half
        ("50.0%", ["a", "b"]),
    ],
)
def test_only_a_printed_figure_is_taken_as_rounded(budget, fitting):
    assert within(budget, [26_214_400, 7_372_800, 13_107_201]).affordable == fitting


@pytest.mark.parametrize("budget", ["1e99", "1e99 GiB", "1e99%", "32k"])
def test_an_absurd_budget_names_no_best(budget):
    found = within(budget, [4, 2, 1])
    assert (found.best, found.problem.startswith("cannot read")) == (None, True)


def test_one_seed_ties_nothing():
    found = within("", [4, 2, 1])
    assert [row["place"] for row in found.rows] == ["best, front", "front", "front"]
    assert found.sentence.endswith(
        "a and b are not tested against it, since an interval needs two seeds in common."
    )


def test_a_compression_is_judged_by_its_peak_and_shared_matrices_are_named(tmp_path):
    variants = {
        "mha": "mha",
        "a": {"name": "a", "cache": "fit4"},
        "b": {"name": "b", "keep": 16, "evict": "snapkv", "every": 128},
    }
    db = make_store(str(tmp_path / "r.db"), SyntheticSuite("s", ("mha", "mqa", "swa"), seeds=2))
    shape = Scale.parse({"layers": 1, "width": 64, "heads": 1, "context": 128}).shape(256)
    for old, (name, entry) in zip(("mha", "mqa", "swa"), variants.items(), strict=True):
        layout = Catalogue().resolve(entry, shape).model.cache_layout()
        change(
            db,
            f"""UPDATE planned_runs SET variant = '{name}' WHERE variant = '{old}';
            UPDATE runs SET cache_layout = '{layout.model_dump_json()}',
                cache_bytes = {layout.stored_bytes(128)},
                kept_cache_bytes = {layout.kept_bytes(128)}
                WHERE id IN (SELECT run_id FROM planned_runs WHERE variant = '{name}')""",
        )
    reader = Reader(db)
    (comparison,) = compare(reader.runs("s"), [])
    found = TradeOff.within(comparison, cache_axis(reader, comparison, None, "bfloat16"), "50%")
    whole, fitted, compressed = found.rows
    assert value(compressed["after compression"]) < value(whole["cache"]) / 2
    assert found.affordable == ["a"]  # b holds all 128 tokens before it keeps 16
    assert f"a needs {fitted['shared matrices']} of fitted matrices" in found.warnings[0]
