"""Works a page's controls in a real browser, as a user does."""

from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

from playwright.sync_api import expect

from benchmarks.browser import PATIENCE_MS, wait_until_drawn

SCREENS = {"laptop": {"width": 1280, "height": 800}, "phone": {"width": 390, "height": 844}}
expect.set_options(timeout=PATIENCE_MS)


def open_page(page, url, path="", /, **selections):
    """Open a page of the server at `url` in a new session, as a link does."""
    page.goto(f"{url}/{path}?{urlencode(selections, doseq=True)}".removesuffix("?"))
    page.wait_for_selector(".stMainBlockContainer .stHtml", state="attached")
    wait_until_drawn(page)
    return page


def address(page):
    return {key: values[0] for key, values in parse_qs(urlsplit(page.url).query).items()}


def settle(page, key, value):
    page.wait_for_function(
        "([key, value]) => new URLSearchParams(location.search).get(key) == value", arg=[key, value]
    )
    wait_until_drawn(page)


def choose(page, label, option, key, value=None):
    if address(page).get(key) != (value or option):
        page.get_by_role("combobox", name=label).scroll_into_view_if_needed()
        wait_until_drawn(page)  # a scroll that ends late would close the list again
        page.get_by_role("combobox", name=label).click()
        page.get_by_role("option", name=option, exact=True).click()
        settle(page, key, value or option)


def enter(page, label, text, key):
    page.get_by_role("textbox", name=label).fill(text)
    page.get_by_role("textbox", name=label).blur()
    settle(page, key, text)


def unfold(page, label):
    """Open an expander. Its content moves until it has its full height, and a click may miss."""
    page.get_by_text(label).click()
    expect(page.locator("details[open]:not([style*=height])", has_text=label)).to_be_visible()


def chart(page, title):
    return page.locator(f'.stVegaLiteChart[aria-label="{title}"]')


def download(page, label):
    with page.expect_download() as started:
        page.get_by_role("button", name=label).first.click()
    return Path(started.value.path()).read_text("utf-8")


def scrolls_sideways(page):
    """Return whether the page as a whole is wider than the screen."""
    return page.locator(".stMain").evaluate("main => main.scrollWidth > main.clientWidth")
