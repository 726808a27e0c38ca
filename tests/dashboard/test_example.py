import pytest

from dashboard.pages import TITLES
from orchestrator.store import example
from tests.dashboard.drawing import Drawn
from tests.dashboard.stores import rows
from tests.suites import cli


@pytest.fixture
def label(real, tmp_path_factory, monkeypatch):
    """With an export of the tests' store in the example's place."""
    packed = tmp_path_factory.mktemp("package") / "example.db.xz"
    assert cli("export", packed, "--slim", "--db", real).status == 0
    monkeypatch.setattr(example, "PACKED", packed)
    ((device,),) = rows(real, "SELECT DISTINCT device_name FROM results")
    return f"The example that ships with qkvbench: small models, run on {device}."


def test_the_commands_show_it_under_its_label_and_leave_the_store_alone(
    label, real, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    done = cli("results", "--example", "--format", "json")
    assert done.rows() == cli("results", "--db", real, "--format", "json").rows()
    assert done.err == f"{label}\n"
    counted = cli("query", "--example", "SELECT COUNT(*) AS runs FROM results", "--format", "json")
    assert [(row["runs"],) for row in counted.rows()] == rows(real, "SELECT COUNT(*) FROM results")
    assert counted.err == f"{label}\n"
    assert cli("report", "--example", "--task", "sort", "--scale", "flat").status == 0
    for path in (tmp_path / "report.html", *tmp_path.glob("*/*.txt")):
        assert label in path.read_text("utf-8")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report-figures", "report.html"]


def test_the_empty_dashboard_offers_it_and_the_way_back(label, tmp_path):
    page = Drawn("tradeoffs", tmp_path / "none.db")
    page.control("Open the example").click()
    assert page.again().texts("notice")[0] == label
    assert len(page.rows) == 4
    page.control("Back to my results").click()
    assert (page.again().charts, page.app.subheader[0].value) == ({}, "No results yet")
    assert list(tmp_path.iterdir()) == []


def test_a_copy_without_it_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(example, "PACKED", tmp_path / "absent")
    for command in (["results"], ["report"], ["dashboard"], ["query", "SELECT 1"]):
        done = cli(*command, "--example")
        assert (done.status, "lacks its example" in done.err) == (2, True)


@pytest.mark.skipif(not example.PACKED.is_file(), reason="needs orchestrator/store/example.db.xz")
@pytest.mark.parametrize("page", TITLES)
def test_every_page_of_the_shipped_example_is_labelled_and_has_figures(page):
    drawn = Drawn(page, None)
    assert drawn.texts("notice")[0].startswith("The example that ships with qkvbench")
    assert drawn.rows if page == "sql" else drawn.charts
