"""Starts the dashboard's server, and a Chromium that can reach no other host."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

from playwright.sync_api import Browser, Page, sync_playwright

CHROMIUM = "chromium", "chromium-browser", "google-chrome"
NO_CALLING_HOME = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 120_000
# The last thing that every page does is to put its selections in the address.
_DRAWN = """() => location.search
    && window.isLaidOut?.()
    && document.querySelector('[data-test-script-state=notRunning]')
    && !document.querySelector('[data-testid=stSkeleton], [data-stale=true]')
    && [...document.querySelectorAll('.stVegaLiteChart')].every(c => c.querySelector('.role-mark'))
"""


def _answers(port: int) -> bool:
    """Return whether the server is ready. It opens its port once before that, to see if it can."""
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as client:
        client.request("GET", "/_stcore/health")
        return client.getresponse().status == 200
    return False


@contextmanager
def serving(*flags: str) -> Iterator[tuple[str, int]]:
    """Run `qkvbench dashboard`, and yield its address and process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "qkvbench", "dashboard", "--port", str(port), *flags]
    with subprocess.Popen(command) as server:
        try:
            for _ in range(PATIENCE_MS // 100):
                if server.poll() is not None or _answers(port):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", server.pid
        finally:
            server.terminate()


@contextmanager
def chromium(path: str) -> Iterator[Browser]:
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=NO_CALLING_HOME) as browser,
    ):
        yield browser


def laptop_page(browser: Browser) -> Page:
    page = browser.new_page(viewport={"width": 1366, "height": 768})
    page.set_default_timeout(PATIENCE_MS)
    return page


def wait_until_drawn(page: Page) -> None:
    page.wait_for_function(_DRAWN, polling=25)


def go_to(page: Page, title: str) -> None:
    """Open a page by clicking its link in the navigation, as a user does."""
    before = page.url.partition("?")[0]
    page.get_by_role("link", name=title, exact=True).first.click()
    page.wait_for_url(lambda url: url.partition("?")[0] != before, wait_until="commit")
    wait_until_drawn(page)
