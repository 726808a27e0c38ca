"""Trade-offs, Speed, Compare and Sizing as a user works them, on a laptop and on a phone."""

import csv
import json
import re
from contextlib import chdir
from pathlib import Path

import pytest
from playwright.sync_api import expect

import qkvbench
from benchmarks.browser import serving
from benchmarks.synthetic_store import SyntheticSuite, make_store
from orchestrator.store.example import example_store
from tests.dashboard.browsing import (
    address,
    choose,
    download,
    enter,
    open_page,
    scrolls_sideways,
    settle,
)
from tests.dashboard.stores import LLAMA_8B, change, rows
from tests.released_models import make_model
from tests.support import prose

pytestmark = pytest.mark.pages
GIB = 2**30


def table(page, number=0):
    head, *body = (
        page.locator(".rows table")
        .nth(number)
        .evaluate("table => [...table.rows].map(row => [...row.cells].map(c => c.textContent))")
    )
    return [dict(zip(head, row, strict=True)) for row in body]


def number(text):
    return float(re.match(r"[\d,.]+", text)[0].replace(",", ""))


def listed(page, label):
    return page.get_by_role("combobox", name=label)


def assert_first_screen(page, most_words):
    """A phone's screen holds the budget and the answer, and a laptop's the whole chart too."""
    width, height = page.viewport_size.values()
    answer, chart = page.locator("p.answer"), page.locator("svg.marks")
    assert len(answer.inner_text().split()) <= most_words
    for each in (page.get_by_role("textbox", name="Budget"), answer, chart):
        box = each.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= width
        assert box["y"] + box["height"] <= height or (each is chart and width < 1280)
    assert not scrolls_sideways(page)


@pytest.mark.parametrize("suite", ["study", "study-families", "study-released"])
def test_the_first_screen_holds_the_budget_a_short_answer_and_the_chart(screen, example_url, suite):
    assert_first_screen(open_page(screen, example_url, suite=suite, budget="50%"), 36)


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    """The address of a store that `shrink` filled, and its answer for each engine."""
    with chdir(folder := tmp_path_factory.mktemp("shrink")), pytest.MonkeyPatch.context() as patch:
        patch.setattr("workers.timing.cell.BURST_SECONDS", 0)
        patch.setattr("orchestrator.shrink.suite.CALIBRATION_TOKENS", 512)
        make_model(folder / "model", head_dim=64)
        Path("book.txt").write_text(prose(3000))
        engines = qkvbench.shrink("model", "book.txt", db="r.db", in_process=True).engines
    with serving("--db", str(folder / "r.db")) as (url, _):
        yield url, engines.values()


def test_shrink_s_first_screen_has_a_line_for_each_engine(screen, shrunk):
    url, engines = shrunk
    assert_first_screen(open_page(screen, url), 36)
    for line, found in zip(
        screen.locator("p.answer").inner_text().splitlines(), engines, strict=True
    ):
        assert f": {found['variant']} (" in line
    expect(screen.locator("p.detail")).to_have_text([each["sentence"] for each in engines])
    expect(screen.locator("p.pointer")).to_contain_text(
        f"See {screen.locator('p.warning').count()} "
    )


def test_the_context_that_is_shown_is_the_one_that_was_timed(screen, example_url):
    page = open_page(screen, example_url, suite="study")
    enter(page, "Context (tokens)", "4096", "context")
    choose(page, "Cost", "decode speed", "cost")
    sql = """SELECT variant, tokens_per_second FROM decode_results
        WHERE suite = 'study' AND context = ? AND batch = 8"""
    for context in (4096, 1024):
        choose(page, "Context (tokens)", f"{context:,}", "context", str(context))
        expect(listed(page, "Context (tokens)")).to_have_value(f"{context:,}")
        speeds = {row["variant"]: number(row["decode speed"]) for row in table(page)}
        assert speeds == pytest.approx(dict(rows(example_store(), sql, context)), abs=0.5)
    for row in table(page)[1:]:
        quotient = speeds[row["variant"]] / speeds["mha"]
        assert number(row["speed ratio"]) == pytest.approx(quotient, abs=0.006)


def test_a_baseline_that_a_scale_lacks_is_not_replaced(screen, example_url):
    page = open_page(screen, example_url, suite="study", baseline="gqa-2", budget="50%")
    expect(page.locator("p.answer")).to_contain_text("Within 8 KiB")
    choose(page, "Scale", "small-conv2", "scale")
    expect(listed(page, "Baseline")).to_have_value("gqa-2")
    expect(page.locator("p.warning").first).to_contain_text("gqa-2 has no cache here")
    expect(page.locator("p.answer")).to_have_count(0)
    enter(page, "Budget", "1 MiB", "budget")
    expect(page.locator("p.answer")).to_contain_text("the baseline, gqa-2, has no runs here")
    choose(page, "Scale", "small", "scale")
    assert address(page)["baseline"] == "gqa-2"


def test_32k_is_read_and_a_slip_gets_a_message_and_loses_nothing(screen, example_url):
    page = open_page(screen, example_url, suite="study", budget="50%", dtype="float32")
    for slip, words in {"lots": "cannot read 'lots'", "1e99": "too large"}.items():
        enter(page, "Context (tokens)", slip, "context")
        expect(page.locator("p.warning")).to_contain_text(words)
        expect(page.locator("p.answer, svg.marks")).to_have_count(0)
        expect(page.get_by_role("textbox", name="Budget")).to_have_value("50%")
    enter(page, "Context (tokens)", "32k", "context")
    # mha keeps 32 KiB for 64 tokens in 16 bits, and so 32 MiB for 32,768 in 32.
    expect(page.locator("p.answer")).to_contain_text("Within 16 MiB")
    enter(page, "Budget", "1e99 GiB", "budget")
    expect(page.locator("p.warning").first).to_contain_text("cannot read '1e99 GiB'")
    expect(page.get_by_role("textbox", name="Context (tokens)")).to_have_value("32k")


def test_a_cache_that_is_copied_from_the_table_is_within_the_budget(screen, example_url):
    page = open_page(screen, example_url, suite="study-released")
    (printed,) = (row["cache"] for row in table(page) if row["variant"] == "int4")
    assert printed == "7.031 MiB"  # 7.03125
    enter(page, "Budget", printed, "budget")
    expect(page.locator("p.answer")).to_contain_text("Within 7.031 MiB of cache, the best is int4")


def test_a_link_that_cannot_be_followed_says_so_at_any_width(screen, example_url):
    open_page(screen, example_url, suite="study", baseline="nothing")
    expect(screen.locator("p.warning").first).to_contain_text("asks for baseline 'nothing'")


@pytest.fixture(scope="module")
def two_devices(tmp_path_factory):
    """A suite that ran on a CPU, and then on a GPU with two more variants and new timings."""
    suite = SyntheticSuite("s", ("mha", "mqa", "swa", "gqa-2"))
    db = change(
        make_store(str(tmp_path_factory.mktemp("devices") / "r.db"), suite),
        """
        UPDATE jobs SET device_name = 'Xeon';
        UPDATE jobs SET device = 'cuda', device_name = 'H100'
            WHERE id IN (SELECT run_id FROM planned_runs WHERE variant IN ('swa', 'gqa-2'));
        CREATE TEMP TABLE j AS SELECT * FROM jobs WHERE kind = 'timing';
        CREATE TEMP TABLE c AS SELECT * FROM timed_cells;
        CREATE TEMP TABLE p AS SELECT * FROM plans;
        CREATE TEMP TABLE t AS SELECT * FROM planned_timings;
        UPDATE j SET id = 'gpu', device = 'cuda', device_name = 'H100';
        UPDATE c SET round_id = 'gpu', tokens_per_second = 1e6 + 50 * tokens_per_second;
        UPDATE p SET id = 2, digest = 'later';
        UPDATE t SET plan_id = 2, round_id = 'gpu';
        INSERT INTO jobs SELECT * FROM j;
        INSERT INTO rounds (id, threads) VALUES ('gpu', 1);
        INSERT INTO timed_cells SELECT * FROM c;
        INSERT INTO plans SELECT * FROM p;
        INSERT INTO planned_timings SELECT * FROM t;
        UPDATE planned_runs SET plan_id = 2;
        """,
    )
    with serving("--db", db) as (url, _):
        yield url, db


def test_two_kinds_of_device_are_never_mixed(screen, two_devices):
    url, db = two_devices
    sql = """SELECT variant, tokens_per_second FROM decode_results_history
        WHERE device_name = ? AND context = 512 AND batch = 1"""
    on_gpu, on_cpu = (dict(rows(db, sql, name)) for name in ("H100", "Xeon"))
    page = open_page(screen, url, cost="decode speed", context=512, batch=1)
    for variants, other in (["mha", "mqa"], "H100"), (["swa", "gqa-2"], "Xeon"):
        speeds = {row["variant"]: number(row["decode speed"]) for row in table(page)}
        assert speeds == pytest.approx({name: on_gpu[name] for name in variants}, abs=0.5)
        expect(page.locator("p.caption")).to_contain_text("batch 1, in float32 on H100")
        expect(page.locator("p.warning").first).to_contain_text(f"on {other} are compared apart")
        gpu = address(page)["device"].replace("cpu", "cuda")
        choose(page, "Scored on", "H100, float32", "device", gpu)
    assert {row["verdict"] for row in table(page)} == {"no pair"}  # mha ran on the CPU
    open_page(page, url, "speed", context=512, batch=1, device="Xeon, 2 threads, float32")
    speeds = {row["variant"]: number(row["decode tok/s"]) for row in table(page)}
    assert speeds == pytest.approx(on_cpu, abs=0.5)


def test_sort_by_orders_both_tables_of_speeds(screen, example_url):
    page = open_page(screen, example_url, "speed", suite="study-speed")
    choose(page, "Sort by", "decode speed, fastest first", "sort", "tokens_per_second")
    for place, column in enumerate(["decode tok/s", "total tok/s"]):
        speeds = [number(row[column]) for row in table(page, place)]
        assert (len(speeds), speeds) == (15, sorted(speeds, reverse=True))
    assert not scrolls_sideways(page)


def test_a_trend_that_cannot_reach_a_size_gives_the_sizes_of_its_scales(screen, example_url):
    page = open_page(screen, example_url, "compare", suite="study-scales", size="300M")
    sql = """SELECT MIN(parameters), MAX(parameters) FROM results
        WHERE suite = 'study-scales' AND variant = 'mha' AND scale != 'small-gpt2'"""
    ((least, most),) = rows(example_store(), sql)
    sizes = f"its scales have {least / 1e3:.3g}k to {most / 1e3:.3g}k parameters"
    expect(page.get_by_text(sizes).first).to_contain_text("no estimate above 26.9M")


def sizing(page, url, config=LLAMA_8B, **asked):
    return open_page(page, url, "sizing", model="a config.json", config=json.dumps(config), **asked)


def test_sizing_opens_with_the_sequences_that_fit_and_saves_them(screen, example_url):
    page = sizing(screen, example_url, context="8k", weights="16GB")
    expect(page.get_by_test_id("stMetric").first).to_have_text(
        f"Sequences that fit{64e9 // GIB:.0f}"
    )
    assert (
        page.locator(".rows").bounding_box()["y"]
        < page.locator("svg.marks").first.bounding_box()["y"]
    )
    enter(page, "Another variant", "q5_1", "variant")
    assert list(table(page)[1].items())[:2] == [
        ("model", "q5_1"),
        ("sequences that fit", f"{64e9 // (GIB * 6 / 16):.0f}"),
    ]
    saved = {row["model"]: row for row in csv.DictReader(download(page, "table").splitlines())}
    assert [(name, row["sequences_that_fit"]) for name, row in saved.items()] == [
        (row["model"], row["sequences that fit"].replace(",", "")) for row in table(page)
    ]
    assert (saved["llama"]["cache_bytes"], saved["llama"]["context"]) == (str(GIB), "8192")

    enter(page, "Another variant", "q5_9", "variant")
    expect(page.locator("p.warning")).to_contain_text("Another variant")
    assert table(page)[0]["cache of one sequence"] == "1 GiB"
    enter(page, "Another variant", "{keep: 1024, evict: snapkv, every: 8192}", "variant")
    whole, compressed = table(page)[:2]
    assert number(compressed["sequences that fit"]) <= number(whole["sequences that fit"])
    assert number(compressed["after compression"]) == pytest.approx(128, rel=0.05)  # MiB
    assert not scrolls_sideways(page)


def test_a_misspelt_key_is_warned_of_and_a_refused_file_leaves_no_figures(screen, example_url):
    misspelt = json.loads(json.dumps(LLAMA_8B).replace("key_value", "key_vlaue"))
    page = sizing(screen, example_url, misspelt)
    expect(page.locator("p.warning")).to_contain_text("If it means num_key_value_heads")
    figures, refusal = page.get_by_test_id("stMetric").first, page.get_by_text("is over 4 MiB")
    expect(refusal).to_be_hidden()

    def upload(content):
        file = {"name": "config.json", "mimeType": "application/json", "buffer": content}
        page.locator("input[type=file]").set_input_files(file)

    upload(b" " * 5_000_000)
    expect(refusal).to_be_visible()
    expect(figures).to_be_hidden()
    upload(json.dumps(LLAMA_8B).encode())
    settle(page, "config", json.dumps(LLAMA_8B))
    expect(figures).to_be_visible()
    expect(refusal).to_be_hidden()
    upload(b"not JSON")
    expect(page.locator("p.warning")).to_contain_text("this is not JSON")
    expect(page.locator(".rows, svg.marks")).to_have_count(0)
