import pytest

from benchmarks.browser import CHROMIUM, chromium, laptop_page, serving
from benchmarks.synthetic_store import SyntheticSuite, make_store
from tests.dashboard.browsing import SCREENS
from tests.dashboard.drawing import every_page
from tests.dashboard.stores import KEYS
from tests.suites import cli, run_here


@pytest.fixture(scope="session")
def real(tmp_path_factory, _own_data_cache):
    """A store that a real run filled. Tests must not change it."""
    folder = tmp_path_factory.mktemp("real")
    done = run_here(folder, **KEYS)
    assert done.status == 0, done.err
    return folder / "r.db"


@pytest.fixture(scope="session")
def pages(real):
    return every_page(real)


@pytest.fixture
def copy(real, tmp_path):
    assert cli("import", real, "--db", tmp_path / "copy.db").status == 0
    return tmp_path / "copy.db"


@pytest.fixture(scope="session")
def twenty(tmp_path_factory):
    """Twenty variants, of which several share a cache size."""
    return make_store(str(tmp_path_factory.mktemp("twenty") / "r.db"), SyntheticSuite())


@pytest.fixture(scope="module")
def browser(program):
    with chromium(program(*CHROMIUM)) as browser:
        yield browser


@pytest.fixture
def page(browser):
    page = laptop_page(browser)
    yield page
    page.close()


@pytest.fixture(scope="module")
def _one_tab(browser):
    """A tab that has loaded Streamlit's scripts once opens later pages much sooner."""
    return laptop_page(browser)


@pytest.fixture(params=SCREENS)
def screen(request, _one_tab):
    """A tab as wide as a laptop's screen, and then a phone's. No script in it may fail."""
    errors = []

    def record(error):
        errors.append(error)

    _one_tab.set_viewport_size(SCREENS[request.param])
    _one_tab.on("pageerror", record)
    yield _one_tab
    _one_tab.remove_listener("pageerror", record)
    _one_tab.goto("about:blank")  # a page that refreshes itself would go on doing so
    assert errors == []


@pytest.fixture(scope="session")
def example_url(_own_data_cache):
    """The address of a dashboard that shows the shipped example."""
    with serving("--example") as (url, _):
        yield url
