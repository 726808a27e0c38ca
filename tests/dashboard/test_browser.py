"""The real server in a real browser, over a store that a real run filled."""

import csv
import json
import math
import re
from statistics import fmean

import psutil
import pytest
from playwright.sync_api import expect

from benchmarks.browser import go_to, laptop_page, serving, wait_until_drawn
from tests.dashboard.browsing import address, chart, choose, download, enter, settle
from tests.dashboard.stores import SUITE, TASK, VARIANT, VARIANTS, losses, rows

pytestmark = pytest.mark.pages

MARKS = "g:is(.mark-symbol, .mark-rect).role-mark path[aria-label]"
LABELS = "g.mark-text.role-mark text[aria-label=label]"
INJECTED = "b, img[src=x], .katex, :is(svg, .stack, .rows) script"
GPT2 = '{"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12}'
IS_UNCOVERED = """element => {
    const box = element.getBoundingClientRect();
    const covers = other => other.left < box.right && box.left < other.right
        && other.top < box.bottom && box.top < other.bottom;
    return ![...document.querySelectorAll('.stElementToolbar')]
        .some(toolbar => covers(toolbar.getBoundingClientRect()));
}"""


@pytest.fixture(scope="module")
def server(real):
    with serving("--db", str(real)) as server:
        yield server


@pytest.fixture(scope="module")
def tab(browser, server):
    """One tab for all tests, since loading Streamlit's scripts takes longer than any page."""
    page = laptop_page(browser)
    page.emulate_media(color_scheme="dark")
    page.troubles = []
    page.on("pageerror", lambda error: page.troubles.append(error))
    page.on("request", lambda request: page.troubles.extend(foreign(request.url, server[0])))
    page.goto(f"{server[0]}/sql")
    wait_until_drawn(page)
    return page


def foreign(url, own):
    return [] if url.startswith((own, "data:", "blob:")) else [url]


@pytest.fixture
def visit(tab):
    """Whatever a test then does, no name may become markup and no request may leave."""

    def to(title):
        if not tab.title().startswith(title):
            go_to(tab, title)
        return tab

    yield to
    assert (tab.troubles, tab.locator(INJECTED).count()) == ([], 0)


def boxes(marks):
    """Return each element's bounding box, by its text or its description."""
    return dict(
        marks.evaluate_all(
            """all => all.map(one => [
                one.textContent || one.getAttribute('aria-label'),
                one.getBoundingClientRect().toJSON(),
            ])"""
        )
    )


def test_a_budget_picks_a_winner_and_a_link_shows_a_colleague_the_same(visit, real):
    page = visit("Trade-offs")
    choose(page, "Task", "text", "task")
    choose(page, "Scale", "tiny", "scale")
    enter(page, "Budget", "2 KiB", "budget")
    means = {name: fmean(losses(real, name)) for name in VARIANTS}
    best = min("mqa", VARIANT, key=means.get)
    change = 100 * math.expm1(means[best] - means["mha"])
    answer = f"the best is {best} (2 KiB, 25% of mha's), with perplexity {change:+.1f}% against mha"
    expect(page.locator("p.answer")).to_contain_text(answer)
    expect(page.locator(f'{LABELS}[font-weight="700"]')).to_have_text(best)
    drawn = {tip.partition(": ")[0]: box for tip, box in boxes(page.locator(MARKS)).items()}
    middle = {name: box["y"] + box["height"] / 2 for name, box in drawn.items()}
    assert min(middle, key=middle.get) == max(means, key=means.get)
    assert drawn["mqa"]["x"] < drawn["linear"]["x"] < drawn["mha"]["x"]
    ink = page.locator(f'{MARKS}[aria-label^="mha:"]').evaluate("e => getComputedStyle(e).fill")
    assert min(json.loads(f"[{ink[4:-1]}]")) > 200  # light, on the dark theme

    records = {row["variant"]: row for row in csv.DictReader(download(page, "CSV").splitlines())}
    assert set(records) == {*VARIANTS[:3], f"'{VARIANT}"}
    assert float(records["mqa"]["mean"]) == pytest.approx(
        100 * math.expm1(means["mqa"] - means["mha"])
    )
    # The click is what submits the field, so the page still shows the previous budget.
    page.get_by_role("textbox", name="Budget").fill("3 KiB")
    assert "Within 3 KiB of cache" in download(page, "SVG")
    enter(page, "Budget", "2 KiB", "budget")

    link = page.url
    assert address(page)["suite"] == SUITE
    page.goto(link)  # a new session, which knows only the address
    expect(page.locator("p.answer")).to_contain_text(answer)
    assert page.url == link


def test_the_controls_follow_the_cost_and_an_unreadable_budget_names_no_winner(visit):
    page = visit("Trade-offs")
    choose(page, "Task", "text", "task")
    choose(page, "Scale", "tiny", "scale")
    enter(page, "Budget", "banana", "budget")
    expect(page.locator("p.warning").first).to_contain_text("cannot read 'banana'")
    expect(page.locator(f'p.answer, td:text("best"), {LABELS}[font-weight="700"]')).to_have_count(0)
    enter(page, "Context (tokens)", "64", "context")
    enter(page, "Budget", "50%", "budget")
    choose(page, "Baseline", "mqa", "baseline")
    expect(page.locator("p.answer")).to_contain_text("ithin 2 KiB of cache")  # mqa's is 4 KiB
    choose(page, "Task", "sort", "task")
    expect(page.locator("p.answer")).to_contain_text("With no budget")
    expect(page.get_by_role("textbox")).to_have_count(1)
    expect(page.get_by_role("textbox", name="Budget")).to_have_value("")
    assert (address(page)["cost"], address(page).keys() & {"budget", "context"}) == (
        "parameters",
        set(),
    )
    assert address(visit("Compare"))["baseline"] == "mqa"
    choose(page, "Baseline", "mha", "baseline")


def test_compare_draws_the_figures_of_the_chosen_task(visit):
    page = visit("Compare")
    choose(page, "Task", "text", "task")
    choose(page, "Scale", "tiny", "scale")
    counts = {"Every seed": 8, "Learning-rate sweep": 8, "Trend over scales": 6}
    for title, count in counts.items():
        expect(chart(page, title).locator(MARKS)).to_have_count(count)
    expect(chart(page, "Loss by position")).to_contain_text("Loss against mha (nats)")
    expect(chart(page, "Variants by tasks").locator(".mark-rect [aria-label]")).to_have_count(10)
    expect(chart(page, "Variants by tasks")).to_contain_text(VARIANT)
    expect(chart(page, "Learning-rate sweep").locator("[aria-label*=selected]")).to_have_count(4)
    choose(page, "Metric", "loss", "metric")
    expect(chart(page, "Variants by tasks")).not_to_contain_text("perplexity")
    chart(page, "Every seed").hover()
    for button in page.get_by_role("button", name="PDF").all()[1:3]:
        assert button.evaluate(IS_UNCOVERED)
    choose(page, "Task", TASK, "task")
    expect(page.locator("p.section")).to_have_text(f"Task {TASK} at scale flat")
    expect(chart(page, "Recall by distance")).to_contain_text("chance")
    expect(chart(page, "Recall by distance")).to_contain_text("guessing from the context")
    expect(chart(page, "Every seed").locator(MARKS)).to_have_count(4)


def test_speed_draws_the_cells_of_the_chosen_batch(visit, real):
    page = visit("Speed and memory")
    choose(page, "Batch", "1", "batch")
    sql = "SELECT variant, context, tokens_per_second FROM decode_results WHERE batch = 1"
    speeds = chart(page, "Throughput against context").locator(MARKS)
    expect(speeds.first).to_have_attribute("aria-label", re.compile("batch 1"))
    assert {tip.partition(";")[0] for tip in boxes(speeds)} == {
        f"{name}, context {context}, batch 1: {speed:,.1f} tok/s"
        for name, context, speed in rows(real, sql)
    }
    # 2 layers, a key and a value, 4 heads of 8, 64 tokens, 4 bytes.
    assert "mha, context 64, batch 1: 32 KiB" in boxes(chart(page, "Cache growth").locator(MARKS))
    expect(chart(page, "Peak memory").locator(MARKS)).to_have_count(8)
    tiles = chart(page, "Fraction of the roofline").locator(".mark-rect [aria-label]")
    expect(tiles).to_have_count(16)
    choose(page, "Sort by", "decode speed, fastest first", "sort", "tokens_per_second")
    fastest = rows(real, f"{sql} AND context = 64 ORDER BY tokens_per_second DESC")
    expect(page.locator(".rows td:first-child")).to_have_text([name for name, *_ in fastest])


def test_sizing_draws_an_uploaded_config(visit):
    page = visit("Sizing")
    sizes = chart(page, "Cache by variant").locator(MARKS)
    assert "mha: 2.5 GiB" in boxes(sizes)  # 81,920 bytes a token, as the paper has it
    choose(page, "Model", "a config.json", "model")
    config = {"name": "config.json", "mimeType": "application/json"}
    # Text that is still being typed when the file arrives must not take the file's place.
    page.get_by_role("textbox", name="Or paste it").fill("{")
    page.locator("input[type=file]").set_input_files(config | {"buffer": GPT2.encode()})
    settle(page, "config", GPT2)
    enter(page, "Context (tokens)", "1024", "context")
    expect(page.get_by_test_id("stMetricValue").nth(1)).to_have_text("36 MiB")
    expect(sizes.first).to_have_attribute("aria-label", "gpt2: 36 MiB")
    page.get_by_role("textbox", name="Context (tokens)").fill("2,048")
    assert "\ngpt2,75497472\n" in download(page, "CSV")


def test_the_console_answers_as_text_and_its_csv_holds_no_formula(visit):
    page = visit("SQL")
    sql = "SELECT DISTINCT suite, task, -1 AS n FROM results WHERE task_kind = 'recall'"
    enter(page, "One SELECT", sql, "query")
    expect(page.locator(".rows td")).to_have_text([SUITE, TASK, "-1"])
    assert download(page, "Download CSV") == f"suite,task,n\n'{SUITE},'{TASK},-1\n"


def test_the_server_listens_on_loopback_alone_and_serves_no_file(server, real, tab):
    url, process = server[0], psutil.Process(server[1])
    ends = {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    assert ends == {"127.0.0.1"}
    assert not [each.path for each in process.memory_maps() if "libtorch" in each.path]
    corpus = real.with_name("corpus.txt")
    for prefix in ("", "app/static/", "media/", "static/", "component/x/"):
        body = tab.request.get(f"{url}/{prefix}{'..%2F' * 12}{corpus}").text()
        assert corpus.read_text()[:40] not in body
