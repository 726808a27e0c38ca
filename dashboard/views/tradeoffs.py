"""The first page: quality against cache, and the table behind it."""

from collections.abc import Sequence
from html import escape

import streamlit as st

from dashboard.charts import Quality, tradeoff_chart
from orchestrator.comparison import Comparison, compare
from orchestrator.display import (
    cell_row,
    comparison_notes,
    comparison_rows,
    format_interval,
    format_number,
    without_empty_columns,
)
from orchestrator.store.reader import Cell, Reader

HOW_TO_READ = (
    "Lower left is better. Rings and the dashed line mark the Pareto front. "
    "Variants of one size stand side by side."
)
TABLE_STYLE = """<style>
.rows { overflow-x: auto; }
.rows table { width: 100%; border-collapse: collapse; font-size: 0.875rem; }
.rows th, .rows td { padding: 0.3rem 0.5rem; text-align: right; border-bottom: 1px solid #8884; }
.rows td { white-space: nowrap; font-variant-numeric: tabular-nums; }
.rows tr > :first-child { text-align: left; }
</style>"""


def _choose(label: str, options: Sequence[str]) -> str:
    """A selection that lives in the page's address."""
    return st.selectbox(label, list(dict.fromkeys(options)), key=label.lower(), bind="query-params")


def show(reader: Reader) -> None:
    if not (suites := reader.suites()):
        st.info("No suite has been planned into this store yet. `qkvbench run` does that.")
        return
    columns = st.columns(4)
    with columns[0]:
        suite = _choose("Suite", suites)
    cells = reader.cells(suite)
    comparisons = compare(reader.runs(suite), cells)
    if not comparisons:
        st.info("This suite trains nothing, so it has no quality to chart.")
        _show_timings(cells)
        return
    with columns[1]:
        task = _choose("Task", [each.setting.task for each in comparisons])
    with columns[2]:
        scale = _choose("Scale", [each.setting.scale for each in comparisons])
    with columns[3]:
        quality = Quality(_choose("Quality", [each.value for each in Quality]))
    for comparison in comparisons:  # more than one only if the runs are from unlike devices
        if (comparison.setting.task, comparison.setting.scale) == (task, scale):
            _show_comparison(comparison, quality)


def _show_comparison(comparison: Comparison, quality: Quality) -> None:
    dark = st.context.theme.type == "dark"
    if chart := tradeoff_chart(comparison, quality, dark):
        st.altair_chart(chart, width="stretch")
    elif any(standing.seeds for standing in comparison.standings):
        st.info(
            "The baseline has no finished run to compare with. Choose Perplexity to see the rest."
        )
    else:
        st.info("No run has finished with a result yet. The notes below say where each one stands.")
    # `st.text` interprets no markup, and these lines hold users' names.
    st.text(f"{HOW_TO_READ} {comparison.caption}")
    rows = [
        row
        | {
            "perplexity's interval": format_interval(standing.quality, ".3f"),
            "bits/byte": format_number(standing.means["bits_per_byte"], ".3f"),
            "accuracy": format_number(standing.means["accuracy"], ".1%"),
            "parameters": f"{standing.run.parameters:,}",
        }
        for row, standing in zip(comparison_rows(comparison), comparison.standings, strict=True)
    ]
    _table(rows)
    for note in comparison_notes(comparison):
        st.text(note)


def _show_timings(cells: Sequence[Cell]) -> None:
    if cells:
        _table([{"scale": cell.scale} | cell_row(cell) for cell in cells])


def _table(rows: list[dict[str, str]]) -> None:
    """Plain HTML: `st.table` reads cells as Markdown, and `st.dataframe` sorts "10" before "9"."""
    rows = without_empty_columns(rows)
    head = "".join(f"<th>{escape(name)}</th>" for name in rows[0])
    body = "".join(
        f"<tr>{''.join(f'<td>{escape(text)}</td>' for text in row.values())}</tr>" for row in rows
    )
    st.html(f'{TABLE_STYLE}<div class="rows"><table><tr>{head}</tr>{body}</table></div>')
