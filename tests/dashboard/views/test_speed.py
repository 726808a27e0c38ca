from tests.dashboard.drawing import Drawn
from tests.dashboard.stores import (
    change,
)


def test_noisy_and_overhead_bound_cells_are_marked(copy):
    change(
        copy,
        """UPDATE timed_cells SET roofline_fraction = 0.25, spread = (batch = 1) * 0.5,
            bound = CASE context WHEN 32 THEN 'overhead' ELSE 'memory' END""",
    )
    page = Drawn("speed", copy, batch="1", variant="mqa")
    speeds = page.marks("Throughput against context")
    flags = {(row["x"], row["hollow"], row["sign"], row["text"][0] == "(") for row in speeds}
    assert flags == {(64, False, "~", False), (32, True, "~", True)}
    cells = [row["text"] for row in page.marks("Fraction of the roofline")]
    assert cells == ["(0.25) ~", "(0.25)", "0.25 ~", "0.25"]


def test_a_variant_with_no_growing_cache_is_drawn_flat(real):
    growth = Drawn("speed", real, variant="linear").marks("Cache growth")
    assert (len(growth), len({row["y"] for row in growth})) == (2, 1)


def test_a_suite_that_only_times_points_to_its_timings(copy):
    change(copy, "DELETE FROM planned_runs")
    assert "on the page Speed and memory" in Drawn("compare", copy).texts("notice")[0]
    assert len(Drawn("speed", copy).rows) == 4


def test_the_table_sorts_by_value_and_puts_a_missing_value_last(copy):
    change(
        copy,
        """UPDATE timed_cells SET cache_bytes = (SELECT CASE variant WHEN 'mha' THEN NULL
            WHEN 'mqa' THEN 2048 WHEN 'linear' THEN 900 ELSE 10240 END
            FROM planned_timings WHERE planned_timings.model_id = timed_cells.model_id)""",
    )
    page = Drawn("speed", copy, sort="cache_bytes")
    assert [row["cache"] for row in page.rows] == ["900 B", "2 KiB", "10 KiB", ""]
