"""What the Runs page says. test_runs_in_browser.py checks that it keeps itself up to date."""

import json
import math
import re
from html import unescape
from urllib.parse import parse_qsl, urlsplit

import altair as alt
import pytest
import yaml
from scipy import stats

import qkvbench
from tests.dashboard.drawing import Drawn
from tests.dashboard.stores import change
from tests.dashboard.views.scripted_driver import scripted_driver
from workers.spec.events import FAILURES

DIFFERENCE = "Validation loss against the baseline"
TRACEBACK = 'Traceback (most recent call last):\n  File "{}", line 3\nValueError: <b>*no*</b>\n'


@pytest.fixture
def db(tmp_path):
    return tmp_path / "r.db"


@pytest.fixture
def driver(tmp_path, db):
    with scripted_driver(tmp_path, db) as driver:
        yield driver


def table(page, column):
    """Return the rows of the first table that has this column."""
    for html in page.html.split("<table>")[1:]:
        head, *body = (
            list(map(unescape, re.findall("<t[hd].*?>(.*?)</t[hd]>", row, re.DOTALL)))
            for row in html.partition("</table>")[0].split("<tr>")[1:]
        )
        if column in head:
            return [dict(zip(head, row, strict=True)) for row in body]
    return []


def record(page):
    return table(page, "run")[0]


def repeating_suite(page):
    return yaml.safe_load("\n".join(page.app.code[0].value.splitlines()[1:-2]))


def test_a_running_job_says_what_it_is_doing_and_never_reads_0_or_100_per_cent(driver, db):
    driver.plan(variants="[mha]", seeds="[0, 1, 2, 3, 4, 5, 6]")
    driver.claim(("mha", 0))
    for seed, progress in enumerate([0.0, 0.00037, 0.29, 0.999, 1.0], start=1):
        driver.start(("mha", seed))
        driver.report(("mha", seed), progress=progress)
    page = Drawn("runs", db, seed="5")
    assert [(row["status"], row["progress"]) for row in table(page, "job")] == [
        ("starting", ""),
        ("training", "0.03%"),
        ("training", "29%"),
        ("training", "99%"),
        ("scoring", ""),
        ("waiting for a worker", ""),
    ]
    assert page.app.get("progress")[0].proto.text == "0 of 7 jobs have ended: 1 pending, 6 running."
    assert record(page)["status"] == "scoring"


def test_a_retried_job_waits_for_a_worker_again(driver, db):
    driver.plan()
    driver.start(("mha", 0))
    driver.report(("mha", 0), progress=0.5)
    driver.claim(("mha", 0))
    assert table(Drawn("runs", db), "job")[0]["status"] == "waiting for a worker, attempt 2"


def test_a_job_whose_lease_has_passed_has_lost_its_driver(driver, db):
    driver.plan()
    driver.start(("mha", 0))
    change(db, "UPDATE drivers SET lease_until = 1")
    page = Drawn("runs", change(db, "UPDATE jobs SET lease_until = 1, driver = NULL"))
    assert page.texts("warning")[0].startswith("Its driver stopped")
    assert record(page)["status"] == "lost its driver"
    assert page.app.get("progress")[0].proto.text.endswith(": 3 pending, 1 lost its driver.")


@pytest.mark.parametrize(
    ("seconds", "attempts", "took"),
    [(95.5, 3, "95.5 s"), ("NULL", 1, "7.0 s"), ("NULL", 3, "7.0 s (last attempt only)")],
)
def test_took_covers_all_attempts_or_says_that_it_does_not(driver, db, seconds, attempts, took):
    driver.plan()
    driver.run(("mha", 0))
    times = "started_at = '2020-01-01 00:00:00.0', finished_at = '2020-01-01 00:00:07.0'"
    change(db, f"UPDATE jobs SET seconds = {seconds}, attempt = {attempts}, {times}")
    assert record(Drawn("runs", db))["took"] == took


def test_equal_failures_are_grouped_and_each_link_opens_its_own_run(driver, db):
    name = "a&b=<i>#'"
    variants = json.dumps(["mha", {"name": name, "window": 8}])
    driver.plan(variants=variants, seeds="[0, 1, 2]", train="{lr: [1e-5, 0.00123456789]}")
    failed = [(name, 0, 1e-5), (name, 2, 1e-5), (name, 1, 0.00123456789)]
    for job in failed:
        driver.fail(job, TRACEBACK.format("one.py"))
    driver.fail(("mha", 2), TRACEBACK.format("another.py"))
    driver.fail(("mha", 0), "loss nan, gradient nan by step 4", "diverged")
    driver.fail(("mha", 1), "loss inf, gradient 1.5e+30 by step 1,200", "diverged")
    page = Drawn("runs", db)
    assert page.texts("warning") == [
        "1 failed: ValueError: <b>*no*</b>",
        "3 failed: ValueError: <b>*no*</b>",
        "2 diverged, such as: loss nan, gradient nan by step 4",
    ]
    assert not re.search("<[bi]>", page.html)
    links = [urlsplit(unescape(each)) for each in re.findall('<a href="(.*?)"', page.html)]
    opened = [record(Drawn("runs", db, **dict(parse_qsl(link.query)))) for link in links[1:4]]
    assert [row["run"] for row in opened] == [driver.ids[job] for job in failed]


def test_a_large_group_is_counted_in_full(driver, db):
    driver.plan(variants="[mha]", seeds=str(list(range(30))))
    for seed in range(30):
        driver.fail(("mha", seed), "")
    page = Drawn("runs", db)
    assert page.texts("warning") == ["30 failed: no error was recorded"]
    assert (page.html.count("<a "), "and 6 more" in page.html) == (24, True)


def test_another_suite_that_is_running_is_pointed_out(driver, db):
    driver.plan(name="old")
    driver.plan(name="new", variants="[mqa]")
    assert "Another suite" not in Drawn("runs", db, suite="old").html
    driver.start(("mqa", 0))
    assert 'running: <a href="?suite=new">new</a>' in Drawn("runs", db, suite="old").html


def test_validation_loss_is_drawn_and_its_difference_is_the_paired_mean(driver, db):
    driver.plan(variants="[mha, mqa]", seeds="[0, 1, 2, 3]")
    mha = [[3.0, 2.5, 2.2, 2.1], [3.1, 2.6, 2.3, 2.15], [3.2, 2.4, 2.25, 2.12], [9, 9, 9, 9]]
    mqa = [[2.9, 2.49, 2.21, 2.12], [2.7, 2.57, 2.3, 2.16], [3.0, 2.39, 2.27, 2.15]]
    for name, curves in (("mha", mha), ("mqa", mqa)):
        for seed, curve in enumerate(curves):
            driver.run((name, seed), validation=curve)
    page = Drawn("runs", db, seed="1")
    assert list(page.charts) == ["Training loss", "Validation loss", DIFFERENCE, "Gradient norm"]
    drawn = [
        (row["x"], row["y"]) for row in page.marks("Validation loss") if row["variant"] == "mqa"
    ]
    assert sorted(drawn) == list(zip([10, 20, 30, 40], mqa[1], strict=True))
    differences = page.marks(DIFFERENCE)
    assert [row["x"] for row in differences] == [20, 30, 40]
    assert [row["y"] for row in differences] == pytest.approx([-0.05 / 3, 0.01, 0.02])
    low, high = stats.ttest_rel([2.12, 2.16, 2.15], [2.1, 2.15, 2.12]).confidence_interval()
    assert differences[-1]["tip"].endswith(f"(95% interval {low:+.4f} to {high:+.4f}, 3 seeds)")
    for chart in page.charts.values():
        alt.TopLevelLayerSpec.validate(chart)


def test_curves_without_validation_loss_are_drawn_without_it(driver, db):
    driver.plan()
    for name in ("mha", "q-mqa"):
        driver.run((name, 0), validation=[None, None])
    assert list(Drawn("runs", db).charts) == ["Training loss", "Gradient norm"]


def test_each_variant_is_shown_at_its_own_best_learning_rate(driver, db):
    driver.plan(variants="[mha, mqa]", seeds="[0]", train="{lr: [0.001, 0.002]}")
    losses = {("mha", 0.001): 2.0, ("mha", 0.002): 2.3, ("mqa", 0.001): 2.4, ("mqa", 0.002): 2.1}
    for (name, lr), loss in losses.items():
        driver.run((name, 0, lr), loss, validation=[loss])
    page = Drawn("runs", db, variant="mqa")
    assert {row["variant"]: row["y"] for row in page.marks("Validation loss")} == {
        "mha": 2.0,
        "mqa": 2.1,
    }
    assert "rates: 0.001 for mha; 0.002 for mqa." in page.texts("caption")[0]
    assert record(page)["run"] == driver.ids["mqa", 0, 0.002]
    assert page.set("Learning rate", "0.001").marks(DIFFERENCE)[0]["y"] == pytest.approx(0.4)


def search_column(page, column):
    return {row["variant"]: row[column] for row in table(page, "seeds finished")}


def test_a_search_for_seeds_shows_each_present_width_until_its_limit(driver, db):
    noise = {"mha": 0, "gqa-2": 0.001, "mqa": 0.03}

    def loss(name, seed):
        return 2 + seed / 10 + noise[name] * (-1) ** seed

    def run_planned():
        for run in driver.rounds.plan.runs:
            if (job := (run.entry.variant, run.job.seed)) not in driver.attempts:
                driver.run(job, loss(*job))

    def width(name, seeds):
        own, mha = ([loss(each, seed) for seed in range(seeds)] for each in (name, "mha"))
        low, high = stats.ttest_rel(own, mha).confidence_interval()
        return 100 * (math.exp(high) - math.exp(low)) / 2

    def shown_width(name):
        return float(search_column(page, "95% interval")[name].strip("±%"))

    driver.plan(variants="[mha, gqa-2, mqa]", seeds="{within: 1, max: 8}")
    page = Drawn("runs", db)
    assert set(search_column(page, "state").values()) == {"waiting for runs to finish"}
    run_planned()
    states = ["baseline", "narrow enough", "needs more seeds"]
    assert list(search_column(page.again(), "state").values()) == states
    assert shown_width("mqa") == pytest.approx(width("mqa", 6), abs=0.1)
    assert page.texts("caption")[0].endswith("change in perplexity against mha is within ±1%.")

    driver.next_round()
    assert search_column(page.again(), "seeds finished")["mqa"] == "6 of 8"
    assert search_column(page, "state")["gqa-2"] == "narrow enough"
    run_planned()
    assert search_column(page.again(), "state")["mqa"].startswith("too wide at the limit of seeds")
    assert shown_width("mqa") == pytest.approx(width("mqa", 8), abs=0.1)
    assert shown_width("gqa-2") == pytest.approx(width("gqa-2", 6), abs=0.01)

    page.set("Seed", "7").set("Variant", "gqa-2")
    assert "No run at this seed and learning rate: gqa-2." in page.texts("notice")
    assert "This is its run at seed 0 and learning rate 0.005." in page.html
    assert record(page)["run"] == driver.ids["gqa-2", 0]


def test_a_search_for_learning_rates_shows_what_it_tried_and_what_holds_it_up(driver, db):
    driver.plan(variants="[mha, mqa, swa]", train="{lr: auto}")
    for lr, loss in {0.0005: 2.2, 0.001: 2.0, 0.002: 2.1}.items():
        driver.run(("mha", 0, lr), loss)
        driver.run(("mqa", 0, lr), 3 - lr)
    driver.fail(("swa", 0, 0.001), "no")
    driver.next_round()
    tried = "0.0005, 0.001, 0.002"
    assert [list(row.values()) for row in table(Drawn("runs", db), "seeds finished")] == [
        ["mha", "waiting for runs to finish", "1 of 2", "0.001", tried, ""],
        ["mqa", "choosing the learning rate", "1 of 2", "0.002 so far", tried, "0.004"],
        ["swa", "held up by a failed run", "0 of 2", "", "", tried],
    ]


def test_a_suite_with_jobs_left_and_no_driver_says_that_it_has_stopped(new_store, tmp_path):
    db = new_store()
    with scripted_driver(tmp_path, db) as driver:
        driver.plan(variants="[mha]", train="{lr: auto}")
        driver.run(("mha", 0, 0.001))
        assert Drawn("runs", db).texts("warning") == []  # between two jobs
        driver.start(("mha", 0, 0.002))
        driver.rounds.close()
    page = Drawn("runs", db)
    assert page.texts("warning")[0].startswith("The suite stopped, with 2 jobs left. Run the")
    assert search_column(page, "state") == {"mha": "stopped"}


def test_each_failed_timing_is_listed_once_under_its_own_name_until_it_is_retried(
    new_store, tmp_path
):
    db, decode = new_store(), "{contexts: 64, max_batch: 1, memory: [1GiB, 2GiB]}"
    with scripted_driver(tmp_path, db) as driver:
        driver.plan(variants="[mha]", seeds="0", decode=decode)
        for memory in (None, 2**30, 2**31):
            driver.fail_timing(memory, "ValueError: no clock")
        driver.fail(("mha", 0), "ValueError: no data")
        page, cell = Drawn("runs", db), "timing of mha at tiny, context 64, batch 1"
        assert page.texts("warning")[1] == "3 failed: ValueError: no clock"
        listed = re.search(f"{cell}[^<]*", page.html)[0].split(" · ")
        assert listed == [cell, f"{cell}, in 1 GiB", f"{cell}, in 2 GiB"]
        assert len(set(driver.rounds.plan.labels().values())) == 4  # as `run` reports them

        driver.writer.reopen(driver.rounds.plan.job_ids, FAILURES)
        assert "ValueError" not in page.again().html
        assert (record(page)["status"], record(page).get("took")) == ("pending", None)
    for view in (qkvbench.results, qkvbench.decode_results, qkvbench.serving_results):
        assert set(view(db=db).status) == {"pending"}
        assert view(db=db).error.isna().all()


def test_a_job_that_was_cancelled_with_an_error_loses_it_when_it_is_claimed(driver, db):
    driver.plan()
    driver.fail(("mha", 0), "its storage failed", "cancelled")
    assert "its storage failed" in Drawn("runs", db).html
    driver.claim(("mha", 0))
    assert "its storage failed" not in Drawn("runs", db).html


def test_runs_from_two_kinds_of_device_are_named_and_never_paired(new_store, tmp_path):
    db, keys = new_store(), {"variants": "[mha, mqa]", "train": "{precision: float32}"}
    with scripted_driver(tmp_path, db) as driver:
        driver.plan(**keys)
        driver.run(("mha", 0), validation=[2.0])
        driver.run(("mha", 1), validation=[2.0], device="cuda")
        driver.run(("mqa", 0), validation=[2.5], device="cuda")
        driver.run(("mqa", 1), validation=[2.1], device="cuda")
    page = Drawn("runs", db, variant="mqa")
    assert page.texts("caption")[0].endswith("in float32 on Some CPU and Some GPU.")
    assert [row["y"] for row in page.marks(DIFFERENCE)] == pytest.approx([0.1])
    assert record(page)["device"] == "Some GPU"
    assert repeating_suite(page)["resources"] == {"device": "cuda", "cpus": 1}


def test_the_command_has_the_threads_ranks_and_micro_batch_that_the_run_really_had(driver, db):
    text = "{text: {corpus: corpus.txt, resources: {cpus: 7}, train: {micro_batch: 4}}}"
    driver.plan(tasks=text)
    driver.run(("mha", 0), threads=3, ranks=2, micro_batch=1, compile=True)
    page = Drawn("runs", db)
    suite = repeating_suite(page)
    assert suite["resources"] == {"device": "cpu", "cpus": 3, "ranks": 2}
    assert suite["tasks"]["text"] == {
        "corpus": "corpus.txt",
        "train": {"lr": 0.005, "precision": "float32", "micro_batch": 1, "compile": True},
    }
    assert "--in-process" not in page.app.code[0].value
    pending = repeating_suite(page.set("Seed", "1"))
    assert pending["resources"]["cpus"] == 7
    assert pending["tasks"]["text"]["train"]["micro_batch"] == 4


def test_a_variant_without_softmax_has_no_attention_maps(real):
    assert Drawn("runs", real, variant="linear").texts("notice")[-1].startswith("No attention map")


def test_sizing_works_while_postgresql_is_down(postgres, tmp_path):
    db = postgres.new_database()
    with scripted_driver(tmp_path, db) as driver:
        driver.plan()
    page = Drawn("sizing", db)
    assert "small: tiny" in page.control("Model").options
    postgres.stop()
    try:
        page.set("Context (tokens)", "1024")
    finally:
        postgres.start()
    assert "80 MiB" in [each.value for each in page.app.metric]  # the paper's 81,920 bytes a token
    assert page.texts("notice")[0].startswith("The store cannot be read")
    assert page.texts("warning") == []
