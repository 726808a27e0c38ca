"""Each chart takes a form that hides no variant, on a page and in a paper's column."""

import io
import math
import re
from dataclasses import replace

import pytest
from PIL import Image

from benchmarks.synthetic_store import TWENTY, SyntheticSuite, make_store
from dashboard.charts import files, sizing
from dashboard.charts.axes import Axis
from dashboard.charts.figure import Figure
from dashboard.charts.palette import FIXED, Palette
from dashboard.charts.recovery import recovery
from dashboard.charts.series import Series
from dashboard.gallery import Gallery
from orchestrator.sizing import PRESET_NAMES, Scenario, from_preset, other_variants
from orchestrator.store import details
from tests.dashboard.charts.scenes import Scene, report_figures
from tests.dashboard.stores import change

COLUMN_POINTS = 234
OTHER_SUITES = "study study-encoders study-families study-recall study-scales study-released-360m"
OTHER_SUITES += " study-budgets study-larger study-rounding"


@pytest.fixture(scope="module")
def example(_own_data_cache):
    return Gallery.of_example()


def faults(figures):
    found = {}
    for name, figure in figures.items():
        wide, column = Scene(figure), Scene(figure.printed(COLUMN_POINTS))
        points = min(text["fontSize"] for text in column.texts) * COLUMN_POINTS / column.width
        found[name] = wide.hidden() + column.hidden() + ([f"{points} pt"] if points < 7 else [])
    assert found
    return {name: own[:3] for name, own in found.items() if own}


@pytest.mark.parametrize(
    "suite",
    [
        "study-speed",
        *(
            pytest.param(n, marks=pytest.mark.pages)
            for n in ("study-released", *OTHER_SUITES.split())
        ),
    ],
)
def test_no_chart_of_the_example_hides_a_variant(example, suite):
    assert set(example.catalog.suites) == {"study-speed", "study-released", *OTHER_SUITES.split()}
    assert faults(report_figures(example, suite)) == {}


def test_sizing_hides_no_variant():
    model, scenario = from_preset(PRESET_NAMES[0]), Scenario.parse({"context": 32768})
    models = [model, *other_variants(model, context=scenario.context)]
    charts = sizing.cache_sizes, sizing.cache_growth
    assert faults({chart: chart("", models, scenario, Palette()) for chart in charts}) == {}


@pytest.mark.pages
def test_no_chart_of_forty_variants_hides_one(tmp_path):
    suites = SyntheticSuite("s", TWENTY, scales=2, seeds=2, rates=2)
    db = make_store(str(tmp_path / "r.db"), suites)
    change(
        db,
        """UPDATE planned_runs SET variant = 'a-twin-of-' || variant, scale = 's0'
        WHERE scale = 's1'; UPDATE planned_runs SET comparison = 'one'""",
    )
    figures = report_figures(Gallery.open(db), "s")
    assert len(next(iter(figures.values())).rows) == 40
    assert faults(figures) == {}


def test_forty_variants_of_one_s_own_and_all_built_in_ones_look_different():
    names = ["mha", "released", *FIXED, *(f"mine-{n}" for n in range(40))]
    styles = map(Palette(names).of, names)
    assert len({(style["colour"], style["shape"]) for style in styles}) == len(names)


def series(values, y=None):
    rows = [
        {"variant": name, "x": 2**x, "y": value, "tip": f"{name}: {value}", "text": f"{value}"}
        for name, own in values.items()
        for x, value in enumerate(own)
    ]
    draw = Series(rows, Palette(), Axis("x", "log"), y or Axis("y", from_zero=True)).draw
    return Scene(Figure("", draw, rows, ""))


def test_one_value_of_x_gives_bars_whose_lengths_are_in_proportion():
    bars = [bar for bar in series({"a": [10], "b": [30]}).items("rect") if bar["height"] < 10]
    assert bars[1]["width"] / bars[0]["width"] == pytest.approx(3, rel=0.01)


def test_lines_stay_in_one_plot_until_they_are_equal():
    apart, equal = series({"a": [1, 2], "b": [3, 4]}), series({"a": [1, 2], "b": [1, 2]})
    assert (len(apart.owned("symbol")), apart.owned("rect")) == (4, [])
    assert (equal.owned("symbol"), len(equal.owned("rect"))) == ([], 4)


@pytest.mark.parametrize("outlier", [900, -900])
def test_an_outlier_s_line_is_drawn_whole_on_a_scale_of_its_own(outlier):
    ramp = [n / 7 for n in range(8)]
    values = {
        name: [n * each for each in ramp]
        for name, n in zip("abcd", (1, 2, 3, outlier), strict=True)
    }
    scene = series(values, Axis("y"))
    for name in "cd":
        heights = [mark["y"] for own, mark in scene.owned("symbol") if own == name]
        assert len(set(heights)) == 8
        assert max(heights) - min(heights) > 60


def test_kl_is_logarithmic_and_has_room_for_zero():
    kl = {"released": [0], "a": [1e-4], "b": [1e-2], "c": [1], "d": [100]}
    zero, a, b, c, d = (mark["x"] for _, mark in series(kl, Axis("KL", "log")).owned("symbol"))
    assert zero + 30 < a < b - 30
    assert d - c == pytest.approx(c - b, rel=0.01)


@pytest.mark.parametrize("pixels", [80, 250, 800])
@pytest.mark.parametrize(
    "values",
    [[2.883615], [2.883615, 2.883616], [27, 248], [21_500, 25_700], [0.002, 9e6], [1, 1e300]],
)
def test_ticks_are_round_and_a_speed_has_none_below_zero(values, pixels):
    for axis in Axis(""), Axis("", "auto", from_zero=True):
        ticks = axis.covering(values).on(0, pixels).ticks()
        assert 0 < len(set(ticks.values())) == len(ticks)
        assert max(len(re.sub(r"e.*|\D", "", label).strip("0")) for label in ticks.values()) <= 3
        assert not axis.from_zero or min(ticks) >= 0


def test_a_mark_stands_at_its_cache_where_it_hides_no_other(example):
    figure = report_figures(example, "study", scales=["small"])[
        "study-code-small-perplexity-against-cache"
    ]
    at = {name: mark["x"] for name, mark in Scene(figure).owned("symbol")}
    octave = at["mqa"] - at["q-mqa"]
    for row in figure.rows:
        expected = at["q-mqa"] + octave * math.log2(row["cost"] / 4096)
        assert at[row["variant"]] == pytest.approx(expected, abs=0.5)


def test_equal_caches_are_drawn_in_rows_and_fit_a_column(tmp_path):
    db = make_store(str(tmp_path / "r.db"), SyntheticSuite("s", ("gqa-2", "q-k=v", "q=k=v")))
    figure, *_ = report_figures(Gallery.open(db), "s").values()
    assert len({row["cost"] for row in figure.rows}) == 1
    assert len({mark["y"] for _, mark in Scene(figure).owned("symbol")}) == 3
    assert figure.caption.startswith("Left is better")
    printed = figure.printed(COLUMN_POINTS)
    pdf, png = (files.content(printed, form) for form in ("pdf", "png"))
    assert float(re.search(rb"/MediaBox \[0 0 ([\d.]+)", pdf)[1]) == pytest.approx(COLUMN_POINTS)
    image = Image.open(io.BytesIO(png))
    assert image.width / image.info["dpi"][0] == pytest.approx(3.25, abs=0.01)


def test_recovery_has_no_level_unless_every_line_has_it_on_its_own_text(example):
    suite = example.catalog.suites["study-released"]
    runs = example.runs(suite, task="wikitext", scale="smollm2-135m-recovered")
    curves = details.validation_curves(example.reader, runs)

    def levels():
        figure = recovery(runs, curves, example.palette, "")
        return [text["text"] for text in Scene(figure).texts if "released" in text["text"]]

    assert levels() == ["released: 8.913"]
    own = next(iter(curves.values()))
    own[0] = replace(own[0], validation_loss=2.3)
    assert levels() == []
    del own[0]
    assert levels() == []
