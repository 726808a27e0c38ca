import math

import numpy as np
import pytest
from scipy import stats

import qkvbench
from orchestrator.analysis.line_fit import Line, Point
from orchestrator.analysis.metrics import PERPLEXITY
from orchestrator.analysis.scaling import Gap, Trend, read_size
from orchestrator.analysis.statistics import Estimate
from tests.dashboard.drawing import Drawn
from tests.suites import cli, write_suite
from workers.errors import InputError

NOISE = np.array([-1, 1, -0.5, 0.5]) / 1000


def trend_of(percents, sizes=(1e6, 4e6, 16e6), noise=NOISE):
    gaps = []
    for size, percent in zip(sizes, percents, strict=False):
        values = (math.log1p(percent / 100) + noise).tolist()
        change = Estimate.of(values).through(PERPLEXITY.shown_change)
        gaps.append(
            Gap(
                f"s{len(gaps)}",
                size,
                Point.of(math.log(size), Estimate.of(values), len(values)),
                change,
            )
        )
    return Trend("v", PERPLEXITY, gaps)


def test_the_line_is_that_of_least_squares():
    x, y = [0, 1, 3, 4], [2.0, 2.5, 2.7, 4.1]
    line = Line([Point(*each, variance=0, samples=5) for each in zip(x, y, strict=True)])
    fit = stats.linregress(x, y)
    assert line.at(9).mean == pytest.approx(fit.intercept + 9 * fit.slope)
    # Exact means leave only the scatter, and so the textbook's prediction interval.
    spread = sum((each - 2) ** 2 for each in x)
    error = fit.stderr * math.sqrt(spread * (1 + 1 / 4) + (9 - 2) ** 2)
    assert line.at(9).half_width == pytest.approx(stats.t.ppf(0.975, 2) * error)


@pytest.mark.parametrize("seeds", [3, 8])
def test_the_band_covers_a_true_line_beyond_the_scales(seeds):
    random, covered = np.random.default_rng(0), []
    for _ in range(1500):
        draws = [(x, 5 - x + random.normal(0, 1 + x, seeds)) for x in (0, 1, 2)]
        found = Line([Point.of(x, Estimate.of(values.tolist()), seeds) for x, values in draws]).at(
            5
        )
        covered.append(found.low <= 0 <= found.high)
    assert 0.94 <= np.mean(covered) <= 0.99


def test_a_gap_that_shrinks_is_followed_and_marked_as_an_extrapolation():
    trend = trend_of([100 * math.expm1(each) for each in (0.06, 0.05, 0.04)])
    assert trend.at(256e6).mean == pytest.approx(100 * math.expm1(0.02))
    assert trend.left_out.mean == pytest.approx(trend.gaps[-1].change.mean)
    assert "+2.0% (+1.8 to +2.3) at 256M parameters, which is an extrapolation" in trend.sentence(
        256e6
    )
    assert "extrapolation" not in trend.sentence(8e6)


@pytest.mark.parametrize(
    ("trend", "size", "reason"),
    [
        (trend_of([6, 5]), 1e7, "at 2 sizes, and a fit needs 3"),
        (trend_of([6, 5, 4], (1e6, 1.1e6, 9e6)), 1e7, "at 2 sizes"),
        (trend_of([6, 5, 4], (1e6, 1.5e6, 2e6)), 3e6, "differ by a factor of 2"),
        (
            trend_of([6, 5, 4]),
            5e9,
            "1M to 16M parameters, which supports no estimate above",
        ),
        (trend_of([6, 5, 4]), 4.1e9, "no estimate above 4.096G"),
        (trend_of([6, 5, 4]), 1e3, "no estimate below 3.91k"),
        (trend_of([6, 2, 5]), 3e7, "do not lie on a line"),
    ],
)
def test_data_that_cannot_support_an_estimate_gets_none(trend, size, reason):
    assert trend.at(size) is None
    assert reason in trend.sentence(size)


def test_noise_widens_the_band_and_is_no_reason_to_decline():
    assert trend_of([6, 2, 5], noise=60 * NOISE).at(3e7).half_width > 5


@pytest.mark.parametrize("text", ["1.2B", "1200M", "1.2e9", "1,200,000,000", "1.2 b"])
def test_a_size_is_read_as_people_write_it(text):
    assert read_size(text) == 1.2e9


@pytest.mark.parametrize("text", ["", "7", "-1B", "1,2B", "2GB", "1e99"])
def test_any_other_size_is_refused(text):
    with pytest.raises(InputError, match="such as 300M"):
        read_size(text)


def test_the_command_python_the_page_and_the_report_give_one_answer(tmp_path, new_store):
    shapes = {f"w{n}": f"width: {n}" for n in (8, 16, 32)} | {"other": "width: 64, style: gpt2"}
    scales = ", ".join(f"{k}: {{layers: 1, heads: 2, context: 16, {v}}}" for k, v in shapes.items())
    db, train = new_store(), "{steps: 2, batch: 2, lr: 1e-4}"
    suite = write_suite(tmp_path, scales=f"{{{scales}}}", variants="[mha, mqa]", train=train)
    assert cli("run", suite, "--in-process", "--db", db).status == 0

    (row,) = cli("trend", "--at", "100k", "--db", db, "--format", "json").rows()
    assert qkvbench.trend(at=1e5, db=db).to_dict("records") == [row]
    table = qkvbench.compare(db=db).query("scale != 'other'")
    sizes, changes = (
        table.query("variant == 'mha'").parameters,
        table.query("variant == 'mqa'").change,
    )
    line = np.polyfit(np.log(sizes), np.log1p(changes / 100), 1)
    assert row["change"] == pytest.approx(100 * np.expm1(np.polyval(line, np.log(1e5))))
    assert (row["scales"], row["largest_scale"], row["extrapolated"]) == (3, "w32", True)

    shown = cli("trend", "--at", "100k", "--db", db).out
    (sentence,) = (line for line in shown.splitlines() if line.startswith("mqa: "))
    assert "built or trained otherwise: other" in shown
    page = Drawn("compare", db, size="100k")
    assert sentence in page.html
    kinds = {mark.get("kind") for mark in page.marks("The gap at other sizes")}
    assert {"measured", "estimated"} <= kinds
    flags = "--at", "100k", "--figure-format", "none", "--scale=w8", "--scale=w16"
    report = tmp_path / "report.html"
    assert "three scales" in cli("report", "-o", report, "--db", db, *flags).err
    assert cli("report", "-o", report, "--db", db, *flags, "--scale=w32").status == 0
    assert sentence in report.read_text("utf-8")
