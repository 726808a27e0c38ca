import math
from itertools import product
from statistics import fmean

import pytest

from dashboard.charts import quality
from dashboard.gallery import Gallery
from orchestrator.analysis.comparison import compare
from tests.dashboard.drawing import Drawn, words
from tests.dashboard.stores import (
    TASK,
    VARIANTS,
    losses,
    rows,
    searched_store,
    unfinish,
)
from workers.spec.events import Breakdown

SWEEP = "Learning-rate sweep"


def test_compare_has_every_seed_every_learning_rate_and_every_task(real, pages):
    page, mha = pages["compare"], losses(real, "mha")
    assert [row["x"] for row in page.marks("Every seed")] == pytest.approx(
        [
            100 * math.expm1(loss - mha[n])
            for v in VARIANTS
            for n, loss in enumerate(losses(real, v))
        ]
    )
    sql = "SELECT variant, lr, AVG(validation_loss) FROM results WHERE scale = 'tiny' GROUP BY 1, 2"
    swept = {(row["variant"], row["x"]): row["y"] for row in page.marks("Learning-rate sweep")}
    assert swept == pytest.approx({(name, lr): loss for name, lr, loss in rows(real, sql)})
    accuracy = dict(
        rows(real, "SELECT variant, AVG(accuracy) FROM results WHERE task = ? GROUP BY 1", TASK)
    )
    cells = {(row["row"], row["column"]): row["text"] for row in page.marks("Variants by tasks")}
    points = 100 * (accuracy["mqa"] - accuracy["mha"])
    assert cells["mqa", f"{TASK}\tflat\taccuracy (points)"].strip("()") == f"{points:+.1f}"
    assert len(cells) == 4 + 3 * 2


def test_recall_by_distance_is_the_mean_of_the_stored_seeds(real):
    drawn = Drawn("compare", real, task=TASK, variant="mqa").marks("Recall by distance")
    sql = """SELECT variant, (low + high) / 2.0, 100 * AVG(value) FROM results
        JOIN breakdowns USING (run_id) WHERE name = 'accuracy_by_distance' GROUP BY 1, 2"""
    stored = {(name, middle): value for name, middle, value in rows(real, sql)}
    assert {(row["variant"], row["x"]): row["y"] for row in drawn} == pytest.approx(stored)


def test_the_heat_map_follows_the_metric_and_every_chart_the_baseline(real):
    page = Drawn("compare", real, metric="loss", baseline="mqa")
    cells = {(row["row"], row["column"]): row["text"] for row in page.marks("Variants by tasks")}
    assert {column.rpartition("\t")[2] for _, column in cells} == {"loss (nats)"}
    differences = [a - b for a, b in zip(losses(real, "mha"), losses(real, "mqa"), strict=True)]
    shown = cells["mha", "text\ttiny\tloss (nats)"].strip("()")
    assert float(shown) == pytest.approx(fmean(differences), abs=5e-5)
    seeds = [row["x"] for row in page.marks("Every seed") if row["variant"] == "mha"]
    assert seeds == pytest.approx(differences)
    assert [each for each in page.texts("caption") if "from mha" in each] == []


def test_a_baseline_that_one_scale_lacks_pairs_nothing_there(real):
    page = Drawn("compare", real, scale="flat", baseline="linear")
    assert "The baseline, linear, is not in this comparison" in page.texts("notice")[0]
    cells = page.marks("Variants by tasks")
    assert {row["text"] for row in cells if "\tflat" in row["column"]} == {"no pair"}


def test_a_search_s_learning_rates_are_compared_on_the_seed_that_they_share(tmp_path):
    db = searched_store(tmp_path)
    drawn = Drawn("compare", db).marks(SWEEP)
    sql = "SELECT variant, lr, validation_loss FROM results WHERE seed = 0"
    assert {(row["variant"], row["x"]): row["y"] for row in drawn} == {
        (name, lr): loss for name, lr, loss in rows(db, sql)
    }
    selected = {row["variant"]: row["x"] for row in drawn if "selected" in row["tip"]}
    assert selected == {"mha": 0.002, "mqa": 0.004, "swa": 0.002}
    assert [row["tip"] for row in drawn if "provisional" in row["tip"]] == []


def test_the_sweep_keeps_a_diverged_learning_rate_and_marks_a_provisional_choice(tmp_path):
    db = searched_store(tmp_path)
    of = "id IN (SELECT run_id FROM results WHERE variant = '{}' AND lr = {})".format
    unfinish(db, "diverged", of("mqa", 0.008))
    unfinish(db, "pending", of("swa", 0.001))
    page = Drawn("compare", db)
    drawn = {(row["variant"], row["x"]): row for row in page.marks(SWEEP)}
    assert drawn["mqa", 0.008]["tip"] == "mqa at 0.008: 1 of 1 seeds diverged"
    assert {key: row["sign"] for key, row in drawn.items() if row["sign"] == "?"} == {
        ("swa", 0.002): "?"
    }
    assert ">diverged</text>" in page.download(SWEEP, "svg")[1].decode()


def test_recall_charts_show_guessing_from_the_context_beside_chance(real):
    def commonest_share(pairs):  # of 8 values, by enumeration
        draws = list(product(range(8), repeat=pairs))
        return 100 * fmean(max(map(each.count, each)) for each in draws) / pairs

    def dashed(figure, channel):
        """The values of the dashed lines, as a reader takes them from two marks."""
        drawn, pixel = figure.canvas.layers, f"p{channel}"
        one, *_, other = sorted(drawn["marks"], key=lambda row: row[channel])
        slope = (other[channel] - one[channel]) / (other[pixel] - one[pixel])
        pixels = dict.fromkeys(row[pixel] for row in drawn["lines"] if "variant" not in row)
        return [one[channel] + slope * (at - one[pixel]) for at in pixels]

    gallery = Gallery.open(str(real))
    (suite,) = gallery.catalog.suites.values()
    (comparison,) = compare(gallery.runs(suite, task=TASK), [], None, None)
    spread = {  # so that no variant hides another
        run.run_id: [
            Breakdown(name, at, at, 0.1 + 0.2 * place, 1)
            for name in ("accuracy_by_distance", "accuracy_by_pairs")
            for at in (2, 4)
        ]
        for place, result in enumerate(comparison.results)
        for run in result.finished
    }
    by_distance, by_pairs = quality.breakdowns(comparison, spread, False, gallery.palette, "")
    overall = (2 * commonest_share(2) + 4 * commonest_share(4)) / 6
    assert dashed(by_distance, "y")[:2] == pytest.approx([12.5, overall], abs=0.1)
    expected = [commonest_share(2), commonest_share(4), 12.5]
    assert dashed(by_pairs, "y")[:3] == pytest.approx(expected, abs=0.1)
    for page in ("compare", "tradeoffs"):
        *_, chart = list(Drawn(page, real, task=TASK, quality="value").charts.values())[:2]
        assert {"chance", "guessing from the context"} <= set(words(chart))
