"""Charts of one round of timings: throughput, memory and the fraction of the roofline."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from operator import attrgetter

from dashboard.charts import tables
from dashboard.charts.axes import Axis, Row
from dashboard.charts.figure import FULL_WIDTH, Figure
from dashboard.charts.palette import BLUE, GREY, Palette
from dashboard.charts.series import Series
from orchestrator.analysis.display import format_bytes
from orchestrator.analysis.speed_ratio import cell_record
from orchestrator.analysis.timed_cells import speed_notes
from orchestrator.store.reader import DecodeResult, ServingResult

NOISY = "~"
MARKS_EXPLAINED = (
    "A hollow mark, or a figure in brackets, is a step that was mostly overhead, which says little "
    f"about the design. {NOISY} marks a noisy timing."
)
SpeedMeasure = tuple[str, str, str, float]  # a title, a column, a unit and the factor to it
DECODE_SPEED = "Decode speed (tokens/s)", "tokens_per_second", "tok/s", 1
SERVING_MEASURES = (
    ("Total speed (tokens/s)", "tokens_per_second", "tokens/s", 1),
    ("Time between tokens (ms)", "step_seconds_p50", "ms", 1e3),
)


def _conditions(cells: Sequence[DecodeResult], fixed: str) -> str:
    cell = cells[0]
    missing = sum(each.status != "done" for each in cells)
    incomplete = f" {missing} of {len(cells)} timings have no result." if missing else ""
    return (
        f"Scale {cell.scale}{fixed}, with untrained weights and a random cache, in {cell.dtype} on "
        f"{cell.hardware}.{incomplete}"
    )


def _point(cell: DecodeResult, x: int, y: float, amount: str, notes: Sequence[str] = ()) -> Row:
    tip = f"{cell.variant}, context {cell.context:,}, batch {cell.batch}: {amount}"
    return {"variant": cell.variant, "x": x, "y": y, "tip": "; ".join([tip, *notes])}


def _flagged(cell: DecodeResult, figure: str) -> str:
    text = f"({figure})" if cell.bound == "overhead" else figure
    return f"{text} {NOISY}" if cell.noisy else text


def _x_axis(cells: Sequence[DecodeResult], along: str) -> Axis:
    title = {"context": "Context (tokens)", "batch": "Batch (sequences)"}[along]
    return Axis.at(title, {getattr(cell, along) for cell in cells})


def _speeds(
    cells: Sequence[DecodeResult], along: str, measure: SpeedMeasure, palette: Palette
) -> Series:
    title, column, unit, factor = measure
    drawn: list[Row] = []
    for cell in filter(attrgetter(column), cells):
        y = factor * getattr(cell, column)
        drawn.append(
            _point(cell, getattr(cell, along), y, f"{y:,.1f} {unit}", speed_notes(cell))
            | {"hollow": cell.bound == "overhead", "sign": NOISY if cell.noisy else ""}
            | {"text": _flagged(cell, f"{y:,.0f}" if y >= 100 else f"{y:#.3g}")}
        )
    return Series(drawn, palette, _x_axis(cells, along), Axis(title, "auto", from_zero=True))


def throughput(cells: Sequence[DecodeResult], along: str, palette: Palette) -> Figure | None:
    """Return decode speed along "context" or "batch". The cells must agree in the other."""
    if not any(cell.tokens_per_second for cell in cells):
        return None
    fixed = f", batch {cells[0].batch}" if along == "context" else f", context {cells[0].context:,}"
    chart = _speeds(cells, along, DECODE_SPEED, palette).draw
    caption = (
        f"From the median step, for the whole batch. {MARKS_EXPLAINED} {_conditions(cells, fixed)}"
    )
    return Figure(f"Throughput against {along}", chart, list(map(cell_record, cells)), caption)


def serving(cells: Sequence[ServingResult], palette: Palette) -> list[Figure]:
    """Return the total speed and the time between tokens, for each amount of memory."""
    figures = []
    for amount, measure in product(
        sorted({cell.memory for cell in cells if cell.status == "done"}), SERVING_MEASURES
    ):
        own = [cell for cell in cells if cell.memory == amount]
        chart = _speeds(own, "context", measure, palette).draw
        caption = (
            f"Each variant decodes as many sequences as fit in {format_bytes(amount)} beside its "
            f"weights. {MARKS_EXPLAINED} {_conditions(own, '')}"
        )
        title = f"{measure[0].partition(' (')[0]} in {format_bytes(amount)}"
        figures.append(Figure(title, chart, list(map(cell_record, own)), caption))
    return figures


def memory(cells: Sequence[DecodeResult], peak: bool, palette: Palette) -> Figure | None:
    """Return the cache size or the peak memory against the context, at one batch size."""
    drawn = [
        _point(cell, cell.context, size, format_bytes(size)) | {"text": format_bytes(size)}
        for cell in cells
        if (size := cell.peak_bytes if peak else cell.cache_bytes) is not None
    ]
    if not drawn:
        return None
    y = Axis("Peak memory" if peak else "Cache", "auto", from_zero=True, unit="bytes")
    chart = Series(drawn, palette, _x_axis(cells, "context"), y).draw
    what = "Weights, cache and working memory" if peak else "The size of the cache's tensors"
    fixed = f", batch {cells[0].batch}"
    caption = f"{what}, measured for the whole batch. {_conditions(cells, fixed)}"
    title = "Peak memory" if peak else "Cache growth"
    return Figure(title, chart, list(map(cell_record, cells)), caption)


def _roofline_cell(cell: DecodeResult) -> Row:
    fraction, overhead = cell.roofline_fraction, cell.bound == "overhead"
    text = cell.status.replace("_", " ") if fraction is None else _flagged(cell, f"{fraction:.2f}")
    amount = text if fraction is None else f"{fraction:.2f} of the roofline, bound by {cell.bound}"
    return {
        "row": cell.variant,
        "column": f"{cell.context:,}\tbatch {cell.batch}",
        "text": text,
        "tip": _point(cell, 0, 0, amount, speed_notes(cell))["tip"],
        "colour": GREY if overhead or fraction is None else BLUE,
        "strength": min(1, fraction or 0),
    }


def roofline(cells: Sequence[DecodeResult]) -> Figure:
    heading = "Fraction of the roofline, by context (tokens) and batch"
    chart = partial(tables.grid, list(map(_roofline_cell, cells)), heading)
    caption = (
        "The shortest time that the device's measured bandwidth and matrix throughput allow, "
        "divided by the time of a step. Near 1, a timing reflects the design. Above 1, the model "
        "fitted in the processor's cache. Grey cells in brackets were mostly overhead, and "
        f"{NOISY} marks a noisy timing. "
        f"{_conditions(cells, '')}"
    )
    rows = list(map(cell_record, cells))
    return Figure("Fraction of the roofline", chart, rows, caption, width=FULL_WIDTH)
