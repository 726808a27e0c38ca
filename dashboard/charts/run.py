"""Charts of training curves, of the similarity of Q, K and V, and of attention maps."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from dashboard.charts import tables
from dashboard.charts.axes import Axis, Row
from dashboard.charts.canvas import Canvas
from dashboard.charts.figure import FULL_WIDTH, Figure
from dashboard.charts.palette import BLUE, GREY, Palette
from dashboard.charts.series import Series
from dashboard.charts.text import shortened
from orchestrator.analysis.display import format_interval, listed
from orchestrator.analysis.metrics import LOSS
from orchestrator.analysis.number_format import format_number
from orchestrator.analysis.statistics import Estimate
from orchestrator.store.reader import Run
from workers.spec.events import AttentionMap, CurvePoint, Similarity

CURVE_TITLES = {
    "loss": "Training loss (nats)",
    "validation_loss": "Validation loss (nats)",
    "gradient_norm": "Gradient norm",
}
STEPS = Axis("Optimiser steps", unit="whole")
OVERFITTING = (
    "Measured on a fixed sample of the validation split. A curve that turns upwards while the "
    "training loss falls shows overfitting. "
)
MAX_DRAWN_POINTS = 100  # of one curve
MEASURES = {
    **{f"cka_{a}{b}": f"CKA\t{a.upper()}, {b.upper()}" for a, b in ("qk", "qv", "kv")},
    **{f"cosine_{a}{b}": f"cosine\t{a.upper()}, {b.upper()}" for a, b in ("qk", "qv", "kv")},
    **{f"rank_{a}": f"effective rank\t{a.upper()}" for a in "qkv"},
}
MAP_RAMP = "#f7fbff", "#08306b"
MAP_PIXELS = 224


def run_conditions(runs: Sequence[Run], data: str) -> str:
    """Return the data, seeds, budget, dtype and devices of runs of one task and scale."""
    seeds, run = sorted({each.seed for each in runs}), runs[0]
    devices = sorted({each.device_name for each in runs if each.device_name})
    return (
        f"Data: {data}. {'Seeds' if seeds[1:] else 'Seed'} {listed(list(map(str, seeds)))}, "
        f"{run.train_tokens:,} tokens at context {run.train_context or run.context:,}, "
        f"in {run.dtype} on {listed(devices) or run.device}."
    )


def _learning_rates(runs: Sequence[Run]) -> str:
    variants = defaultdict[float, dict[str, None]](dict)
    for run in sorted(runs, key=lambda run: run.lr):
        variants[run.lr][run.variant] = None
    if len(variants) == 1:
        return f"Peak learning rate {runs[0].lr:g}."
    parts = (f"{lr:g} for {listed(list(names))}" for lr, names in variants.items())
    return f"Peak learning rates: {'; '.join(parts)}."


def curves(
    runs: Sequence[Run],
    by_run: Mapping[str, Sequence[CurvePoint]],
    column: str,
    palette: Palette,
    data: str,
) -> Figure | None:
    """Return a chart of `column`, a key of `CURVE_TITLES`, or None if no run has measured it."""
    rows, drawn, started = [], list[Row](), []
    for place, run in enumerate(runs):
        own = (point for point in by_run.get(run.run_id, ()) if point.step >= 0)
        curve = [point for point in own if getattr(point, column) is not None]
        started += [run] if curve else []
        labels = {"variant": run.variant, "seed": run.seed, "peak_lr": run.lr}
        rows += [labels | vars(point) for point in curve]
        shown = curve[:: -math.ceil(len(curve) / MAX_DRAWN_POINTS or 1)]
        # A training curve has about three marks, at other steps than its neighbours'.
        spacing = 1 if column == "validation_loss" else max(1, len(shown) // 3)
        for index, point in enumerate(shown):
            value = getattr(point, column)
            marked = index % spacing == place * spacing // len(runs)
            mark = {"variant": run.variant, "x": point.step, "y": value, "bare": not marked}
            tip = {"tip": f"{run.variant}, step {point.step:,}: {value:.4g}"} if marked else {}
            drawn.append(mark | {"line": place} | tip)
    if not drawn:
        return None
    title = CURVE_TITLES[column]
    chart = Series(drawn, palette, STEPS, Axis(title, "auto")).draw
    note = OVERFITTING if column == "validation_loss" else ""
    if column == "loss" and started[0].model:
        note = "A recovery's loss is its KL divergence from the released model. "
    caption = f"{note}{_learning_rates(started)} {run_conditions(started, data)}"
    return Figure(title.partition(" (")[0], chart, rows, caption)


def _paired_differences(
    runs: Sequence[Run], by_run: Mapping[str, Sequence[CurvePoint]]
) -> tuple[list[Row], list[Run]]:
    """Return a row for each variant and step, and the runs that went into the rows."""
    finished = [run for run in runs if run.status == "done" and by_run.get(run.run_id)]
    baselines = {(r.comparison_id, r.seed): r for r in finished if r.variant == r.baseline}
    differences, paired = defaultdict[tuple[str, int], list[float]](list), []
    for run in finished:
        baseline = baselines.get((run.comparison_id, run.seed))
        if baseline is None or baseline is run:
            continue
        paired += [baseline, run]
        theirs = {point.step: point.validation_loss for point in by_run[baseline.run_id]}
        for point in by_run[run.run_id]:
            if (own := point.validation_loss) is None or (other := theirs.get(point.step)) is None:
                continue
            differences[run.variant, point.step].append(own - other)
    rows = [
        {"variant": variant, "step": step, "seeds": len(values)} | asdict(estimate)
        for (variant, step), values in differences.items()
        if (estimate := Estimate.of(values))
    ]
    return rows, paired


def difference_from_baseline(
    runs: Sequence[Run], by_run: Mapping[str, Sequence[CurvePoint]], palette: Palette, data: str
) -> Figure | None:
    """Return a chart of validation loss minus the baseline's, or None if no run has a pair.

    `runs` are of one task and scale, with one learning rate for each variant. The first half of
    training is not drawn, since its large differences would hide those at the end.
    """
    rows, paired = _paired_differences(runs, by_run)
    if not rows:
        return None
    baseline, last_step, drawn = paired[0].variant, max(row["step"] for row in rows), []
    for row in rows:
        if 2 * row["step"] >= last_step:
            interval = format_interval(Estimate(row["mean"], row["low"], row["high"]), "+.4f")
            tip = f"{row['variant']}, step {row['step']:,}: {format_number(row['mean'], '+.4f')}"
            tip += f" (95% interval {interval}, {row['seeds']} seeds)" if interval else " (1 seed)"
            drawn.append(
                {"variant": row["variant"], "x": row["step"], "y": row["mean"], "tip": tip}
            )
    y = Axis(f"Validation loss against {shortened(baseline, 130)} (nats)", negligible=LOSS.margin)
    chart = Series(drawn, palette, STEPS, y, {"": 0}).draw
    caption = (
        f"Each variant's validation loss minus that of {baseline} over the second half of "
        "training, averaged over the seeds that both have finished on the same kind of device. "
        "0.01 nats is 1% of perplexity. Lines that cross near the end mean that the ranking has "
        f"not settled. {_learning_rates(paired)} {run_conditions(paired, data)}"
    )
    return Figure("Validation loss against the baseline", chart, rows, caption)


def _similarity_cell(each: Similarity) -> Row:
    is_rank = each.measure.startswith("rank")
    trained, untrained = (
        "none" if value is None else format(value, ".1f" if is_rank else "z.2f")
        for value in (each.trained, each.untrained)
    )
    name = MEASURES[each.measure]
    return {
        "row": each.layer,
        "column": name,
        "text": f"{trained} ({untrained})",
        "tip": f"layer {each.layer}, {name.expandtabs(1)}: {trained}, untrained {untrained}",
        "colour": GREY if is_rank else BLUE,
        "strength": 0 if is_rank else min(1, abs(each.trained or 0)),
    }


def similarity(run: Run, measured: Sequence[Similarity], data: str) -> Figure:
    cells = [
        _similarity_cell(each) for name in MEASURES for each in measured if each.measure == name
    ]
    chart = partial(tables.grid, cells, "Trained (and untrained), by layer")
    caption = (
        f"{run.variant}. CKA compares two projections' outputs on validation data, and ignores "
        "rotations; the cosine compares their weights. A shared projection gives 1. "
        f"{run_conditions([run], data)}"
    )
    rows = list(map(asdict, measured))
    return Figure("Similarity of Q, K and V", chart, rows, caption, width=FULL_WIDTH)


def _image_url(weights: NDArray[np.float32]) -> str:
    """Return one head's map as an image. As rectangles, 32 heads would be 32,768 marks."""
    light, dark = (np.array(ImageColor.getrgb(colour)) for colour in MAP_RAMP)
    shade = np.sqrt(np.nan_to_num(weights).clip(0, 1))[..., None]
    image = Image.fromarray((light + shade * (dark - light)).round().astype(np.uint8))
    file = io.BytesIO()
    image.resize((MAP_PIXELS, MAP_PIXELS), Image.Resampling.NEAREST).save(file, "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _maps(weights: NDArray[np.float32], width: float) -> Canvas:
    canvas, across = Canvas(width), max(2, int(width // (100 if len(weights) > 8 else 200)))
    step = width / across
    for head, own in enumerate(weights):
        x, y = head % across * step, head // across * (step + 12) + 18
        canvas.text(f"head {head}", (x, y - 9))
        image = {"image": _image_url(own), "tip": f"head {head}"}
        canvas.add("images", image, (x, y), (x + step - 10, y + step - 10))
        canvas.height = y + step - 10
    return canvas


def attention(run: Run, found: AttentionMap, data: str) -> Figure:
    shape = found.heads, found.queries, found.keys
    weights = np.frombuffer(found.weights, "<f2").reshape(shape).astype(np.float32)
    rows = [
        {"head": head, "query": query, "key": key, "weight": weight}
        for (head, query, key), weight in zip(
            np.ndindex(shape), weights.ravel().tolist(), strict=True
        )
    ]
    caption = (
        f"{run.variant}, layer {found.layer}: the first {found.queries} queries (downwards) on the "
        f"first {found.keys} keys (across) of one validation example. The shade goes from white "
        f"at 0 to dark blue at 1, with the square root of the weight. {run_conditions([run], data)}"
    )
    return Figure("Attention maps", partial(_maps, weights), rows, caption, width=FULL_WIDTH)
