"""The page of decode speed and memory, for one round of timings on one device."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

import streamlit as st

from dashboard.charts.speed import roofline, serving
from dashboard.gallery import Gallery
from dashboard.views import setting
from dashboard.widgets import elements
from dashboard.widgets.selections import Selections
from orchestrator.analysis.display import cell_row, timing_caption, untimed_notes
from orchestrator.store.catalog import timed_rounds
from orchestrator.store.reader import DecodeResult

NOT_TIMED = "This suite times nothing. Add a line such as this to it, and run it again."
NO_RESULT = "No timing of this round has a result. The Runs page shows progress and errors."
# For each column of `decode_results` that the table can be sorted by: its name, and the direction.
ORDERS = {
    "suite": ("the suite's order", False),
    "variant": ("variant, A to Z", False),
    "tokens_per_second": ("decode speed, fastest first", True),
    "prefill_tokens_per_second": ("prefill speed, fastest first", True),
    "cache_bytes": ("cache, smallest first", False),
    "peak_bytes": ("peak memory, smallest first", False),
    "roofline_fraction": ("roofline, highest first", True),
}


def _sorted(cells: Sequence[DecodeResult], column: str) -> list[DecodeResult]:
    """Sort cells by a column's stored value. Those without a value come last."""
    known = [cell for cell in cells if getattr(cell, column) is not None]
    known.sort(key=attrgetter(column), reverse=ORDERS[column][1])
    return known + [cell for cell in cells if getattr(cell, column) is None]


def show(gallery: Gallery, selections: Selections) -> None:
    controls = st.container(horizontal=True)
    with controls:
        suite = setting.choose_suite(gallery, selections)
    untimed = untimed_notes(gallery.runs(suite, backend="transformers"))
    elements.write("notice", *untimed)
    if not (rounds := timed_rounds(gallery.reader, suite)):
        if not untimed:
            elements.write("notice", NOT_TIMED)
            st.code("decode: {contexts: [512, 4096], batches: [1, 8]}", language="yaml")
        return
    with controls:
        scale = selections.one("Scale", "scale", [each.name for each in rounds])
        at_scale = [each for each in rounds if each.name == scale]
        with st.container(width=440):
            timed = selections.one("Device", "device", at_scale, name=lambda each: each.hardware)
        cells = gallery.cells(suite, timed)
        context, batch = setting.choose_size(cells, selections)
    names = list(dict.fromkeys(cell.variant for cell in cells))
    shown = selections.some("Variants", "variant", names) or names
    cells = [cell for cell in cells if cell.variant in shown]
    elements.write("warning", *timed.warnings)
    if any(cell.status == "done" for cell in cells):
        figures = gallery.speed_figures(cells, context, batch)
        elements.draw_in_pairs(replace(figure, notes=timed.warnings) for figure in figures)
        elements.draw(replace(roofline(cells), notes=timed.warnings))
    else:
        elements.write("notice", NO_RESULT)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        elements.write("heading", f"At context {context:,}, batch {batch}")
        with st.container(width=280):
            order = selections.one("Sort by", "sort", list(ORDERS), shown=lambda c: ORDERS[c][0])
    at_size = [cell for cell in cells if cell.size == (context, batch)]
    elements.table([cell_row(cell) for cell in _sorted(at_size, order)])
    elements.write("caption", timing_caption(cells[0]))
    if served := [cell for cell in gallery.serving(suite, timed) if cell.variant in shown]:
        elements.write("heading", "At equal memory")
        elements.draw_in_pairs(serving(served, gallery.palette))
        in_memory = [cell for cell in served if cell.context == context]
        by_memory = sorted(_sorted(in_memory, order), key=attrgetter("memory"))
        elements.table([cell_row(cell) for cell in by_memory])
        elements.write("caption", timing_caption(served[0]))
