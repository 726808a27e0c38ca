"""The `size` command."""

import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qkvbench.output.formats import Format, print_records, say
from workers.cache.formats import CacheFormat
from workers.data.paths import expand_home
from workers.errors import InputError, located

if TYPE_CHECKING:
    from orchestrator.sizing import Architecture, Scenario


def _scenario(options: Mapping[str, object]) -> "Scenario":
    """Read the options. An error names the option as it is written on the command line."""
    from orchestrator.sizing import Scenario

    try:
        return Scenario.parse(options)
    except InputError as error:
        key, _, problem = str(error).partition(":")
        raise InputError(f"--{key.replace('_', '-')}:{problem}") from None


def _with_weights(model: "Architecture", scenario: "Scenario") -> "Scenario":
    """Count the weights of one of our own models: at 16 bits, or at 32 with a float32 cache."""
    if scenario.weights or not model.spec or not (scenario.memory or scenario.bandwidth):
        return scenario
    from workers.model.costs import costs

    element_bytes = 4 if scenario.dtype == "float32" else 2
    return _scenario(dict(scenario) | {"weights": costs(model.spec).parameters * element_bytes})


def _record(model: "Architecture", scenario: "Scenario") -> dict[str, object]:
    from orchestrator.sizing import size_model

    figures = asdict(size_model(model, scenario)) | {"weight_bytes": scenario.weights}
    fits = figures.pop("batch_fits")
    return {
        "model": model.name,
        "context": scenario.context,
        "dtype": scenario.dtype,
        **{column: value for column, value in figures.items() if value is not None},
        "layers": model.pattern,
        **({} if fits is None else {"batch_fits": fits}),
    }


def _has_one_size(record: Mapping[str, object]) -> bool:
    return record["kept_cache_bytes"] == record["cache_bytes"] and not record["shared_cache_bytes"]


def size(
    config: Annotated[
        str, typer.Argument(help="A config.json, its folder, a hub name, or a preset scale.")
    ],
    context: Annotated[str, typer.Option(metavar="N", help="The tokens in one sequence.")],
    dtype: Annotated[
        str, typer.Option(help="The cache's dtype: float32, bfloat16, float16, float8 or int8.")
    ] = "bfloat16",
    memory: Annotated[str | None, typer.Option(help="The device's memory, such as 80GB.")] = None,
    bandwidth: Annotated[
        str | None, typer.Option(help="The memory bandwidth, such as 3.35TB/s.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="The weights' size in bytes, such as 16GB.")
    ] = None,
    active_weights: Annotated[
        str | None, typer.Option(help="The part of the weights that one step reads.")
    ] = None,
    batch: Annotated[str, typer.Option(metavar="N", help="The sequences decoded together.")] = "1",
    compare: Annotated[
        bool, typer.Option("--compare", help="Add rows for the usual formats and variants.")
    ] = False,
    variant: Annotated[
        list[str] | None,
        typer.Option(help="Add a row for a name, such as q4_0, or a mapping."),
    ] = None,
    form: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="How to print rows.")
    ] = Format.TABLE,
    plugin: Annotated[
        list[Path] | None, typer.Option(help="A plug-in that a --variant needs.")
    ] = None,
) -> None:
    """Compute the least cache that a released model or a preset scale needs."""
    from orchestrator.analysis.display import format_bytes
    from orchestrator.sizing import other_variants, size_model, sizing_notes, variant_notes
    from orchestrator.sizing.sources import load_architecture
    from orchestrator.sizing.variants import typed_variant

    scenario = _scenario(
        {"context": context, "dtype": dtype, "batch": batch, "memory": memory}
        | {"bandwidth": bandwidth, "weights": weights, "active_weights": active_weights}
    )
    model = load_architecture(config)
    with located("--compare"):
        others = other_variants(model, context=scenario.context) if compare else []
    with located("--variant"):
        catalogue, entries = None, [*map(typed_variant, variant or ())]
    if plugin:
        from orchestrator.resolution.plugins import load_catalogue

        catalogue = load_catalogue([expand_home(str(each)) for each in plugin])
        formats = [name for name, e in catalogue.methods.items() if isinstance(e, CacheFormat)]
        entries = entries or [*catalogue.plugins, *formats]
    with located("--variant"):
        others += (
            other_variants(model, entries, catalogue=catalogue, context=scenario.context)
            if entries
            else []
        )
    records = [_record(each, _with_weights(each, scenario)) for each in (model, *others)]
    for record in records if all(map(_has_one_size, records)) else ():
        del record["kept_cache_bytes"], record["shared_cache_bytes"]
    print_records(records, form)
    sys.stdout.flush()
    notes = sizing_notes(model, _with_weights(model, scenario))
    if compare or others:
        notes += variant_notes(model, [(each, _with_weights(each, scenario)) for each in others])
    total = format_bytes(size_model(model, scenario).cache_bytes)
    for note in (f"One sequence of {scenario.context:,} tokens needs {total} of cache.", *notes):
        say(note)
