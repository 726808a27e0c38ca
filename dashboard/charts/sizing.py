"""Charts of a model's cache under each variant. The sizes are computed, not measured."""

from collections.abc import Sequence
from functools import partial

from dashboard.charts import tables
from dashboard.charts.axes import Axis, Row
from dashboard.charts.figure import Figure
from dashboard.charts.palette import Palette
from dashboard.charts.series import Series
from orchestrator.analysis.display import format_bytes
from orchestrator.sizing import Architecture, Scenario, size_model

COMPUTED = "Computed, not measured"


def _caption(title: str, scenario: Scenario) -> str:
    return (
        f"{COMPUTED}: the least cache that one sequence needs in {scenario.dtype}, for "
        f"{title} and for the same model under each other variant."
    )


def cache_sizes(
    title: str, models: Sequence[Architecture], scenario: Scenario, palette: Palette
) -> Figure:
    sizes = {each.name: size_model(each, scenario).cache_bytes for each in models}
    rows = [{"variant": name, "cache_bytes": size} for name, size in sizes.items()]
    drawn = [
        palette.of(name) | {"y": size, "text": text, "tip": f"{name}: {text}"}
        for name, size in sizes.items()
        if (text := format_bytes(size))
    ]
    name = f"Cache of one sequence at context {scenario.context:,}"
    draw = partial(tables.in_rows, drawn, Axis(name, from_zero=True, unit="bytes"))
    return Figure("Cache by variant", draw, rows, _caption(title, scenario), banner=COMPUTED)


def cache_growth(
    title: str, models: Sequence[Architecture], scenario: Scenario, palette: Palette
) -> Figure:
    longest = max(17, scenario.context.bit_length())
    octaves = [
        2**n for n in range(min(longest - 9, scenario.context.bit_length() - 1), longest + 1)
    ]
    rows, drawn = list[Row](), list[Row]()
    for model in models:
        windows = {slot.limit or 0 for slot in model.layout.slots if slot.growth == "window"}
        bends = {limit for limit in windows if octaves[0] < limit < octaves[-1]}
        for context in sorted({*octaves, *bends, scenario.context}):
            size = size_model(model, scenario.replace(context=context)).cache_bytes
            rows.append({"variant": model.name, "context": context, "cache_bytes": size})
            drawn.append(
                {"variant": model.name, "x": context, "y": size}
                | {"bare": context != scenario.context}
                | {"tip": f"{model.name} at {context:,}: {format_bytes(size)}"}
            )
    room = (scenario.memory or 0) - (scenario.weights or 0)
    levels = {"memory for the cache": room} if room > 0 else {}
    x, y = Axis.at("Context (tokens)", octaves), Axis("Cache of one sequence", "log", unit="bytes")
    draw = Series(drawn, palette, x, y, levels).draw
    return Figure("Cache against context", draw, rows, _caption(title, scenario), banner=COMPUTED)
