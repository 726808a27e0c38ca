from dashboard.views.sql import EXAMPLES
from tests.dashboard.drawing import Drawn


def test_every_example_of_the_console_runs(real):
    page, counts = Drawn("sql", real), []
    for name in EXAMPLES:
        page.control(name).click()
        counts.append(page.again().texts("heading")[0])
    assert counts == ["1 row", "10 rows", "10 rows", "16 rows", "0 rows", "4 rows"]


def test_the_console_stops_at_its_limits(real, monkeypatch):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"
    assert "limit of 100,000 rows" in Drawn("sql", real, query=endless.format("i")).html
    monkeypatch.setattr("dashboard.views.sql.MAX_SECONDS", 0.05)
    assert "stopped after 0.05 s" in Drawn("sql", real, query=endless.format("MAX(i)")).html
