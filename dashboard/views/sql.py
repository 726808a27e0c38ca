"""The SQL page: a console for one read-only statement."""

import streamlit as st

from dashboard import markup
from dashboard.charts.files import MEDIA_TYPES, fingerprint
from dashboard.gallery import Gallery
from dashboard.widgets import downloads, elements
from dashboard.widgets.selections import Selections, prefer_controls
from orchestrator.analysis.csv_text import csv_text
from orchestrator.analysis.number_format import counted
from orchestrator.store.query import run_query

MAX_SECONDS, MAX_ROWS, MAX_MIB = 10, 100_000, 128
SHOWN_ROWS, SHOWN_CHARACTERS = 200, 200
VIEWS = "results", "decode_results", "serving_results", "downstream_results", "comparisons"
EXAMPLES = {
    "Suites": """SELECT suite, MAX(created_at) AS planned, COUNT(*) AS plans
FROM plans
GROUP BY suite
ORDER BY planned DESC""",
    "Mean loss": """SELECT suite, task, scale, variant, cache_bytes,
    AVG(loss) AS loss, COUNT(loss) AS seeds, COUNT(*) - COUNT(loss) AS missing
FROM results
WHERE selected
GROUP BY suite, task, scale, comparison_id, variant, cache_bytes
ORDER BY suite, task, scale, loss""",
    "Intervals": """SELECT suite, task, scale, variant,
    metric, change, change_low, change_high, change_unit, verdict
FROM comparisons""",
    "Speeds": """SELECT suite, scale, variant, context, batch, tokens_per_second, bound, noisy
FROM decode_results
WHERE status = 'done'""",
    "Failures": """SELECT suite, task, scale, variant, seed, lr, status, error
FROM results
WHERE status IN ('failed', 'out_of_memory', 'diverged')""",
    "A training curve": """SELECT step, loss, gradient_norm, lr
FROM curve_points
WHERE run_id = (SELECT MIN(run_id) FROM curve_points)
ORDER BY step""",
}


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:z.6g}"
    text = "NULL" if value is None else value.hex() if isinstance(value, bytes) else str(value)
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}…"


def _show_answer(db: str, sql: str) -> None:
    columns, rows = run_query(db, sql, MAX_SECONDS, MAX_ROWS, max_bytes=MAX_MIB * 2**20)
    with st.container(horizontal=True, vertical_alignment="center"):
        cut = f", of which the first {SHOWN_ROWS} are shown" if len(rows) > SHOWN_ROWS else ""
        elements.write("heading", counted(len(rows), "row") + cut)
        if downloads.button("Download CSV", "query"):
            content = csv_text(columns, rows).encode()
            downloads.save(f"query-{fingerprint(sql)}.csv", MEDIA_TYPES["csv"], content)
    st.html(markup.grid(columns, [list(map(_cell, row)) for row in rows[:SHOWN_ROWS]]))


def show(gallery: Gallery, selections: Selections) -> None:
    console, reference = st.columns([3, 1], gap="large")
    with reference:
        for view in VIEWS:
            elements.write("heading", view)
            elements.write("caption", ", ".join(gallery.reader.columns(view)))
        elements.write(
            "notice",
            "The views show each suite's latest plan. "
            "With _history after its name, each of the first three has every plan.",
        )
    with console:
        sql = selections.text("One SELECT", "query", EXAMPLES["Suites"], height=170)
        with st.container(horizontal=True, vertical_alignment="center"):
            # Leaving the field submits its text, so the button needs no action of its own.
            st.button("Run", type="primary", on_click=prefer_controls)
            for name, example in EXAMPLES.items():
                st.button(name, type="tertiary", on_click=selections.set, args=["query", example])
        elements.write(
            "caption",
            f"Read-only. A query stops at {MAX_SECONDS} s, {MAX_ROWS:,} rows or {MAX_MIB} MiB.",
        )
        with elements.explained():
            _show_answer(gallery.reader.db, sql)
