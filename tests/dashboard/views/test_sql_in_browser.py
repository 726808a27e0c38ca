"""The SQL console and the LaTeX download, on a laptop's screen and a phone's."""

import pytest
from playwright.sync_api import expect

import qkvbench
from benchmarks.browser import serving
from orchestrator.store.example import example_store
from tests.dashboard.browsing import download, enter, open_page, scrolls_sideways, unfold
from tests.orchestrator.analysis.stores import store_of
from tests.servers import PASSWORD
from tests.test_docs import examples

pytestmark = pytest.mark.pages


def ask(page, sql):
    enter(page, "One SELECT", sql, "query")
    assert not scrolls_sideways(page)


def test_the_manual_s_curves_and_intervals_show_on_the_example(screen, example_url):
    open_page(screen, example_url, "sql")
    for table in ("curve_points", "comparisons"):
        (sql,) = (each for each in examples("sql") if table in each)
        ask(screen, sql)
        count = len(qkvbench.query(sql, db=example_store()))
        expect(screen.locator("p.heading", has_text=f"{count:,} rows")).to_be_visible()
    ask(screen, "delete from results")
    expect(screen.locator("p.warning")).to_contain_text("this console only reads")


@pytest.fixture(scope="module")
def postgres_url(postgres):
    db = store_of(postgres.new_database(), {"mha": {0.01: {0: 2.0}}})
    role = f"CREATE ROLE browsing LOGIN PASSWORD '{PASSWORD}';"
    postgres.execute(db, f"{role} GRANT SELECT ON ALL TABLES IN SCHEMA public TO browsing")
    with serving("--db", db.replace("owner", "browsing")) as (url, _):
        yield url


def test_on_postgres_a_write_and_a_wide_result_are_explained(screen, postgres_url):
    open_page(screen, postgres_url, "sql")
    for sql, words in (
        ("UPDATE runs SET loss = 0", "this console only reads"),
        ("SELECT repeat('x', 100000) FROM generate_series(1, 100000)", "is over 128 MiB"),
    ):
        ask(screen, sql)
        expect(screen.locator("p.warning")).to_contain_text(words)


def test_the_downloaded_table_is_the_one_that_python_gives(screen, example_url):
    place = {"suite": "study-released", "task": "wikitext", "scale": "smollm2-135m", "metric": "kl"}
    columns = ["kl", "cache"]
    open_page(screen, example_url, column=columns, **place)
    unfold(screen, "A table for a paper")
    assert download(screen, "LaTeX") == qkvbench.latex(columns=columns, db=example_store(), **place)
