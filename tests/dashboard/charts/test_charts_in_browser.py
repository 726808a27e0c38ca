"""The example's charts as Chromium draws them, on a laptop and on a phone."""

import math
import re
from itertools import combinations

import pytest

from tests.dashboard.browsing import chart, open_page, scrolls_sideways

pytestmark = pytest.mark.pages
MEASURE = """svg => {
    const box = one => one.getBoundingClientRect().toJSON();
    return {
        texts: [...svg.querySelectorAll('text')].map(one => ({
            words: one.textContent, ...box(one),
            size: parseFloat(one.getAttribute('font-size')) * Math.hypot(
                one.getScreenCTM().a, one.getScreenCTM().b),
        })),
        marks: [...svg.querySelectorAll('.role-mark path[aria-label]:not([opacity="0"])')].map(
            one => ({variant: one.getAttribute('aria-label').split(/[:, ]/)[0], ...box(one)})),
    };
}"""
RELEASED = {"suite": "study-released", "task": "wikitext", "scale": "smollm2-135m"}


def overlap(a, b, slack):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return across > slack and min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) > 2 * slack


def middle(box):
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def read(page, title=None):
    """Require every chart to be readable, and return the texts and the marks of one."""
    assert not scrolls_sideways(page)
    charts = page.locator(".stVegaLiteChart svg.marks").all()
    assert charts
    for texts, marks in (each.evaluate(MEASURE).values() for each in charts):
        assert min(text["size"] for text in texts) >= 9.5
        assert [
            (a["words"], b["words"]) for a, b in combinations(texts, 2) if overlap(a, b, 1)
        ] == []
        assert not [
            (a, b)
            for a, b in combinations(marks, 2)
            if a["variant"] != b["variant"] and math.dist(middle(a), middle(b)) < 5
        ]
    texts, marks = chart(page, title).locator("svg.marks").evaluate(MEASURE).values()
    return [text["words"] for text in texts], marks


def test_the_trade_off_has_equal_caches_in_line_and_no_speed_below_zero(screen, example_url):
    open_page(screen, example_url, suite="study", task="code", scale="small")
    _, marks = read(screen, "Perplexity against cache")
    at = {mark["variant"]: middle(mark)[0] for mark in marks}
    assert [at["q-k=v"], at["q=k=v"]] == pytest.approx([at["gqa-2"]] * 2, abs=1)
    open_page(screen, example_url, **RELEASED, cost="decode speed")
    words, marks = read(screen, "Perplexity against decode speed")
    assert len(marks) == 12
    assert [text for text in words if re.match(r"[-−]\d", text)] == []
    assert any("+874.1%" in text for text in words)


def test_every_variant_of_the_pass_key_has_its_own_cells(screen, example_url):
    open_page(screen, example_url, "compare", **RELEASED | {"task": "wikitext/pass-key"})
    _, cells = read(screen, "Pass key by depth")
    assert len({middle(cell) for cell in cells}) == 12 * 5
    _, bars = read(screen, "Pass key by context")
    assert len({round(middle(bar)[1]) for bar in bars}) == 12


def test_no_outlier_flattens_kl_and_recovery_has_the_released_level(screen, example_url):
    open_page(screen, example_url, "compare", **RELEASED, metric="kl")
    _, marks = read(screen, "Means and intervals")
    at = {mark["variant"]: middle(mark)[0] for mark in marks}
    assert at["released"] + 10 < at["int8"] < at["float8"] - 10 < at["int4"] - 20
    open_page(screen, example_url, "compare", **RELEASED | {"scale": "smollm2-135m-recovered"})
    assert "released: 8.913" in read(screen, "Recovery")[0]
    _, marks = read(screen, "Trend over scales")
    before, after = (middle(mark)[1] for mark in marks if mark["variant"] == "q-k=v")
    assert after - before > 20


def test_one_context_gives_each_speed_a_row_and_each_size_has_a_panel(screen, example_url):
    open_page(screen, example_url, "speed", suite="study-speed")
    for title in ("Throughput against context", "Cache growth", "Total speed in 1 GiB"):
        _, marks = read(screen, title)
        assert len({round(middle(mark)[1]) for mark in marks}) == len(marks) > 10
    words, marks = read(open_page(screen, example_url, "sizing"), "Cache against context")
    assert len(marks) > 20
    assert {mark["variant"] for mark in marks} <= set(words)
