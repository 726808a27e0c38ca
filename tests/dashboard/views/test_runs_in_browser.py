"""The Runs page in a real browser. No test reloads it: it has to keep up by itself."""

import os
import re
import signal
import subprocess
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

import qkvbench
from benchmarks.browser import PATIENCE_MS, serving, wait_until_drawn
from tests.dashboard.browsing import SCREENS, chart, choose, open_page, scrolls_sideways, settle
from tests.dashboard.stores import VARIANT
from tests.dashboard.views.scripted_driver import scripted_driver
from tests.gate import Gate
from tests.servers import kill_tree
from tests.suites import COMMAND, write_suite
from workers.spec.events import FAILURES

VARIANTS_DRAWN = """([title, count]) => {
  const chart = `.stVegaLiteChart[aria-label="${title}"]`;
  const marks = document.querySelectorAll(`${chart} [aria-label*=", step "]`);
  return new Set([...marks].map(mark => mark.ariaLabel.split(", step ")[0])).size == count;
}"""


@pytest.fixture
def visit(page):
    """Serve a store and open its Runs page. No script on the page may fail."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    with ExitStack() as stack:

        def open_runs(db):
            url, _ = stack.enter_context(serving("--db", str(db)))
            page.goto(f"{url}/runs")
            return page

        yield open_runs
    assert errors == []


def draws(page, title, variants):
    page.wait_for_function(VARIANTS_DRAWN, arg=[title, variants], timeout=PATIENCE_MS)


def shows(page, text):
    expect(page.get_by_text(text).first).to_be_visible()


def chosen_run(page):
    return page.locator("table", has=page.get_by_role("columnheader", name="run", exact=True))


def follow_a_suite(page, folder, db):
    shows(page, "No results yet")
    with scripted_driver(folder, db) as driver:
        driver.plan(variants="[mha, mqa]", train="{precision: float32}")
        driver.claim(("mha", 0))
        driver.fail(("mqa", 0), "Traceback\n  in the second file\nValueError: second")
        expect(chosen_run(page)).to_contain_text("waiting for a worker")
        page.get_by_text("The error in full").click()
        opened = page.locator("pre", has_text="in the second file")
        expect(opened).to_be_visible()

        driver.start(("mha", 0))
        driver.report(("mha", 0), progress=0.25)
        shows(page, "25%")
        driver.report(("mha", 0), progress=0.5)
        shows(page, "50%")
        expect(chosen_run(page)).to_contain_text("training")
        assert opened.is_visible()

        driver.finish(("mha", 0), validation=[2.5, 2.0])
        driver.fail(("mha", 1), "Traceback\n  in the first file\nValueError: first")
        driver.run(("mqa", 1), validation=[2.6, 2.1], device="cuda")
        shows(page, "4 of 4 jobs have ended: 2 done, 2 failed.")
        expect(chosen_run(page)).to_contain_text("done")
        draws(page, "Validation loss", 1)
        wait_until_drawn(page)
        assert opened.is_visible()
        assert not page.locator("pre", has_text="in the first file").is_visible()

        driver.plan(variants="[mha, mqa, swa]", train="{precision: float32}", device="cuda")
        driver.run(("swa", 0), validation=[2.7, 2.2], device="cuda")
        shows(page, "5 of 6 jobs have ended")
        shows(page, "in float32 on Some CPU and Some GPU.")
        draws(page, "Validation loss", 2)

        page.get_by_role("link", name="mqa, text, tiny, seed 0").click()
        expect(chosen_run(page)).to_contain_text(driver.ids["mqa", 0])


@pytest.mark.pages
def test_the_page_follows_a_suite_from_a_missing_file_to_a_second_plan(visit, tmp_path):
    follow_a_suite(visit(tmp_path / "r.db"), tmp_path, tmp_path / "r.db")


@pytest.mark.slow
def test_the_page_follows_a_suite_in_postgresql_and_outlives_an_outage(visit, postgres, tmp_path):
    db = postgres.new_database()
    page = visit(db)
    follow_a_suite(page, tmp_path, db)
    wait_until_drawn(page)
    postgres.stop()
    try:
        expect(page.locator("p.warning", has_text="127.0.0.1").first).to_be_visible()
        page.get_by_role("link", name="Sizing", exact=True).first.click()
        expect(page.get_by_test_id("stMetricValue").nth(1)).to_have_text("2.5 GiB")
        page.get_by_role("link", name="Runs", exact=True).first.click()
        expect(page.locator("p.warning", has_text="127.0.0.1").first).to_be_visible()
    finally:
        postgres.start()
    shows(page, "5 of 6 jobs have ended")


@pytest.mark.pages
def test_the_page_follows_a_suite_on_ray_and_postgresql_through_a_workers_death(
    visit, postgres, tmp_path
):
    gate, db = Gate(tmp_path), postgres.new_database()
    suite = write_suite(tmp_path, **gate.keys | {"seeds": "[0]"})
    gate.shut()
    with subprocess.Popen([*COMMAND, "run", suite, "--db", db]) as run:

        def is_running():
            assert run.poll() is None

        try:
            (worker,) = gate.held(1, is_running)
            page = visit(db)  # only now, since Ray has just 30 s to start on a busy machine
            expect(chosen_run(page)).to_contain_text("training")
            draws(page, "Training now", 1)
            os.kill(worker, signal.SIGKILL)
            assert len(gate.held(2, is_running)) == 2
            for size in SCREENS.values():
                page.set_viewport_size(size)
                shows(page, "starting, attempt 2")  # it resumes at the gate, before any step
                shows(page, "0 of 1 jobs have ended: 1 running.")
                expect(page.locator("p.warning")).to_have_count(0)
            gate.open()
            shows(page, "1 of 1 jobs have ended: 1 done.")
            expect(chosen_run(page).get_by_role("cell").last).to_have_text("2")  # attempts
            draws(page, "Validation loss", 1)
            assert run.wait() == 0
            expect(page.locator("p.warning")).to_have_count(0)
        finally:
            kill_tree(run.pid)
    steps = qkvbench.query("SELECT step FROM curve_points ORDER BY step", db=db).step
    assert list(steps) == list(range(1, 13))  # each once, across both attempts


@pytest.mark.pages
def test_the_page_is_truthful_about_a_search_its_failures_a_retry_and_a_stop(screen, tmp_path):
    db, decode = tmp_path / "r.db", "{contexts: 64, max_batch: 1, memory: 1GiB}"
    with scripted_driver(tmp_path, db) as driver, serving("--db", str(db)) as (url, _):
        driver.plan(variants="[mha]", train="{lr: auto}", decode=decode)
        page = open_page(screen, url, "runs")
        search = page.locator("table", has_text="seeds finished").get_by_role("cell")
        waiting = "choosing the learning rate"
        expect(search).to_have_text(["mha", waiting, "0 of 2", "0.0005, 0.001, 0.002"])
        expect(page.get_by_role("columnheader", name="learning rates tried")).to_have_count(0)
        driver.run(("mha", 0, 0.001), validation=[2.5, 2.0])
        expect(search).to_have_text(
            ["mha", waiting, "1 of 2", "0.001 so far", "0.001", "0.0005, 0.002"]
        )

        driver.fail(("mha", 0, 0.002), "ValueError: no data")
        for memory in (None, 2**30):
            driver.fail_timing(memory, "ValueError: no clock")
        warnings = page.locator("p.warning")
        failures = ["1 failed: ValueError: no data", "2 failed: ValueError: no clock"]
        expect(warnings).to_have_text(failures)
        shows(page, "batch 1, in 1 GiB")
        wait_until_drawn(page)
        assert not scrolls_sideways(page)

        before = page.url
        page.get_by_role("link", name="mha, text, tiny, seed 0, lr 0.002").click()
        expect(chosen_run(page)).to_contain_text("failed")
        driver.writer.reopen(driver.rounds.plan.job_ids, FAILURES)
        expect(chosen_run(page)).to_contain_text("pending")
        expect(page.get_by_text("ValueError")).to_have_count(0)
        page.go_back()
        expect(page).to_have_url(before)

        driver.rounds.close()
        expect(warnings).to_contain_text(["The suite stopped, with 4 jobs left."])
        expect(search.nth(1)).to_have_text("stopped")


@pytest.mark.pages
def test_back_undoes_one_step_with_each_press(screen, example_url):
    screen.goto("data:text/plain,elsewhere")
    page = open_page(screen, example_url, "runs", suite="study-recall")
    settle(page, "seed", "0")
    first = page.url
    choose(page, "Seed", "1", "seed")
    second = page.url
    if page.viewport_size == SCREENS["phone"]:
        page.get_by_test_id("stExpandSidebarButton").click()
    page.get_by_role("link", name="Compare", exact=True).first.click()
    expect(page).to_have_url(re.compile(r"/compare\?.*suite="))
    wait_until_drawn(page)
    for url in (second, first):
        page.go_back()
        wait_until_drawn(page)
        expect(page).to_have_url(url)
    page.go_back()
    expect(page).to_have_url("data:text/plain,elsewhere")


@pytest.mark.slow
def test_the_page_follows_a_search_into_its_next_round(visit, tmp_path):
    with scripted_driver(tmp_path, tmp_path / "r.db") as driver:
        driver.plan(variants="[mha, mqa]", seeds="{within: 1, max: 12}")
        for run in driver.rounds.plan.runs:
            name, seed = run.entry.variant, run.job.seed
            driver.run((name, seed), 2 + (name == "mqa") * seed / 10)
        page = visit(tmp_path / "r.db")
        shows(page, "needs more seeds")
        driver.next_round()
        shows(page, "waiting for runs to finish")
        shows(page, "4 pending")


@pytest.mark.pages
def test_the_page_draws_the_curves_and_the_attention_of_a_real_run(visit, real):
    page = visit(real)
    wait_until_drawn(page)
    page.get_by_role("combobox", name="Variant").scroll_into_view_if_needed()
    wait_until_drawn(page)  # a scroll that ends late would close the list again
    page.get_by_role("combobox", name="Variant").click()
    page.get_by_role("option", name=VARIANT, exact=True).click()
    expect(page.locator("p.caption", has_text="first 32 queries")).to_contain_text(VARIANT)
    shows(page, "29 of 29 jobs have ended")
    for title, lines in (("Training loss", 4), ("Validation loss against the baseline", 3)):
        draws(page, title, lines)
    expect(chart(page, "Attention maps").locator("image")).to_have_count(4)
    cells = chart(page, "Similarity of Q, K and V").locator(".mark-rect [aria-label]")
    expect(cells).to_have_count(2 * 9)
    page.get_by_role("tab", name="Spec").click()
    expect(page.get_by_role("tabpanel", name="Spec")).to_contain_text('"window": 8')
    assert page.locator("b, img[src=x], .katex, :is(svg, .stack, .rows) script").count() == 0
