"""The real server in a real browser, over a store that a real run filled."""

import socket
import subprocess
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from dashboard.server import stop_address_lookups
from tests.suites import COMMAND, DECODE, cli, run_here
from tests.support import PAPER_VARIANTS

NAME = "<b>*mine*</b> $x$"
MARKS = "g.mark-symbol.role-mark path[aria-label]"
NO_CALLING_HOME = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=60_000)


@contextmanager
def dashboard(db):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*COMMAND, "dashboard", "--db", db, "--port", str(port)]) as server:
        try:
            for _ in range(600):
                with socket.socket() as client:
                    if server.poll() is not None or client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.fixture
def page(program):
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=NO_CALLING_HOME)
        yield browser.new_page(viewport={"width": 1366, "height": 900})
        browser.close()


def test_the_chart_draws_a_mark_a_label_and_an_interval_for_every_variant(page, tmp_path):
    variants = f"[{', '.join(PAPER_VARIANTS)}, {{name: '{NAME}', window: 8}}]"
    assert run_here(tmp_path, variants=variants, decode=DECODE).status == 0
    rows = cli("results", "--db", tmp_path / "r.db", "--format", "json").rows()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    with dashboard(tmp_path / "r.db") as url:
        page.goto(url)
        marks = page.locator(MARKS)
        expect(marks).to_have_count(9)
        assert sorted(page.locator("g.mark-text.role-mark text").all_text_contents()) == sorted(
            [*PAPER_VARIANTS, NAME]
        )
        expect(page.locator("g.mark-line.role-mark path")).to_have_count(1)

        page.get_by_role("combobox", name="Quality").click()
        page.get_by_role("option", name="Perplexity").click()
        expect(page.locator("g.role-axis-title", has_text="Test perplexity")).to_be_visible()
        expect(page.locator("g.mark-rule.role-mark").first.locator("line")).to_have_count(9)
        assert "quality=Perplexity" in page.url

        def centre(name):
            box = page.locator(f'{MARKS}[aria-label*="variant: {name};"]').bounding_box()
            return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

        best, *_, worst = sorted(rows[:8], key=lambda row: row["perplexity"])
        assert centre(best["variant"])[1] > centre(worst["variant"])[1]
        assert centre("q-mqa")[0] < centre("mqa")[0] < centre("gqa-2")[0] < centre("mha")[0]
        assert page.locator(".rows td:first-child").all_text_contents() == [*PAPER_VARIANTS, NAME]
        expect(page.locator(".rows")).to_contain_text(f"{rows[0]['perplexity']:.3f}")
    assert all(request.startswith((url, "data:", "blob:")) for request in requests)


def test_a_store_with_nothing_to_chart_gets_a_helpful_page(page, tmp_path):
    with dashboard(tmp_path / "r.db") as url:
        page.goto(url)
        expect(page.get_by_text("No results yet")).to_be_visible()
        run_here(tmp_path, train="{steps: 3, lr: 1e25}")
        page.reload()
        expect(page.get_by_text("2 of 2 diverged: all.")).to_be_visible()
        run_here(tmp_path, tasks="none", decode=DECODE)
        page.reload()
        expect(page.locator(".rows tr")).to_have_count(5)
        run_here(tmp_path, seeds="0", variants="[linear]")
        page.reload()
        expect(page.locator(MARKS)).to_have_count(1)


def test_a_foreign_origin_is_refused_without_asking_the_internet(monkeypatch):
    from streamlit.web.server.server_util import is_url_from_allowed_origins

    opened = []

    def no_socket(*args, **options):
        opened.append(args)
        raise OSError("blocked by the test")

    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, no_socket)
    stop_address_lookups()
    assert not is_url_from_allowed_origins("http://elsewhere.invalid")
    assert opened == []
