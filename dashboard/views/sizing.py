"""The Sizing page: a model's cache on a device, as it is and under each other variant."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial

import streamlit as st

from dashboard.charts.palette import Palette
from dashboard.charts.sizing import cache_growth, cache_sizes
from dashboard.gallery import Gallery
from dashboard.widgets import downloads, elements
from dashboard.widgets.selections import Selections
from orchestrator.analysis.csv_text import csv_text
from orchestrator.analysis.display import cache_columns, format_bytes
from orchestrator.sizing import (
    CACHE_ELEMENT_BYTES,
    MAX_CONFIG_BYTES,
    PRESET_NAMES,
    Architecture,
    Scenario,
    from_config,
    from_preset,
    other_variants,
    size_model,
    sizing_notes,
    variant_notes,
)
from orchestrator.sizing.architecture import from_released_spec
from orchestrator.sizing.presets import from_scale
from orchestrator.sizing.released import parse_config
from orchestrator.sizing.variants import typed_variant
from orchestrator.store.catalog import PlannedSuite
from orchestrator.store.details import model_spec
from workers.errors import InputError, located
from workers.spec.variants import RELEASED

CONFIG = "a config.json"
_AMOUNTS = {
    "memory": ("Device memory", "80GB", ""),
    "bandwidth": ("Bandwidth", "3.35TB/s", ""),
    "weights": ("Weights", "", "such as 16GB"),
    "active_weights": ("Weights a step reads", "", "all"),
}


def _from_visitor(selections: Selections) -> Architecture | None:
    """Return the model in an uploaded or pasted config. No path or hub name is ever read."""

    def upload_changed() -> None:
        selections.set("config")

    left, right = st.columns([2, 3])
    label = "Upload a released model's config.json"
    file = left.file_uploader(label, key="upload", on_change=upload_changed)
    with st.container(key="refused"):
        too_large = f"That file is over {MAX_CONFIG_BYTES // 2**20} MiB, so it is no config.json."
        elements.write("pointer", f"{too_large} Remove it above to go on.")
    with right:
        # The file is read at every drawing. Were it copied into the text field, a browser that had
        # not yet received the copy would send the field's old text back, and undo the upload.
        if file:
            with located(file.name):
                text = json.dumps(parse_config(file.getvalue()))
            selections.keep("config", [text])
            elements.write("caption", "Remove the file to paste a config in its place.")
        else:
            hint = '{"model_type": "llama", …}'
            text = selections.text("Or paste it", "config", hint=hint, height=98)
    with located(file.name if file else "config.json"):
        return from_config(text, allow_bare=False) if text.strip() else None


def _released(gallery: Gallery, suite: PlannedSuite, scale: str) -> Architecture:
    """Describe a scale's released model from its stored spec, since no file may be read here."""
    for run in gallery.runs(suite, scale=scale, variant=RELEASED):
        return from_released_spec(model_spec(gallery.reader, run), RELEASED)
    raise InputError(
        f"no run of the variant {RELEASED} is stored here; give the model's config.json"
    )


def _count(count: float | None, if_infinite: str) -> str:
    if count is None:
        return ""
    return if_infinite if math.isinf(count) else f"{count:,.0f}"


def _row(model: Architecture, scenario: Scenario, reference: int) -> dict[str, str]:
    size = size_model(model, scenario)
    speed = size.ceiling_tokens_per_second
    ceiling = f"{speed:.2g}" if speed and speed < 10 else _count(speed, "none")
    return {
        "model": model.name,
        "sequences that fit": _count(size.sequences_that_fit, "any number"),
        "cache of one sequence": format_bytes(size.cache_bytes),
        "share": f"{size.cache_bytes / reference:,.1%}" if reference else "",
        "of it, state": format_bytes(size.state_bytes or None),
        **cache_columns(size.cache_bytes, size.kept_cache_bytes, size.shared_cache_bytes),
        "growth a token": format_bytes(size.cache_bytes_per_token),
        "longest context": _count(size.longest_context, "no limit"),
        "decode ceiling, tok/s": "does not fit" if size.batch_fits is False else ceiling,
        "layers": model.pattern,
    }


def _save_sizes(title: str, models: Sequence[Architecture], scenario: Scenario) -> None:
    """Save every figure in full, with the columns of `qkvbench size` and what was asked."""
    records = [
        {"model": each.name, **asdict(size_model(each, scenario)), "layers": each.pattern}
        | dict(scenario)
        for each in models
    ]
    text = csv_text(list(records[0]), (list(record.values()) for record in records))
    downloads.save_text(f"{title} sequences that fit", "csv", "text/csv", text)


def _show_sizes(
    title: str, models: Sequence[Architecture], scenario: Scenario, palette: Palette
) -> None:
    model, *others = models
    rows = [_row(each, scenario, size_model(model, scenario).cache_bytes) for each in models]
    notes = [
        *sizing_notes(model, scenario),
        *variant_notes(model, [(each, scenario) for each in others]),
    ]
    with st.container(horizontal=True, vertical_alignment="center"):
        elements.write("section", f"{title}, at context {scenario.context:,}")
        is_clicked = downloads.button("Download the table", "sizes")
    warnings = [note for note in notes if note.startswith("Warning:")]
    elements.write("warning", *warnings)
    elements.write("notice", *(note for note in model.notes if note not in warnings))
    fit = "Sequences that fit" if scenario.weights else "Sequences that fit, not counting weights"
    tiles = {
        fit: "sequences that fit",
        "Cache of one sequence": "cache of one sequence",
        f"Longest context at batch {scenario.batch}": "longest context",
        f"Decode ceiling at batch {scenario.batch} (tokens/s)": "decode ceiling, tok/s",
    }
    for column, (label, name) in zip(st.columns(len(tiles)), tiles.items(), strict=True):
        column.metric(label, rows[0][name] or None)
    elements.table(rows)
    elements.write("notice", *(note for note in notes if note not in (*warnings, *model.notes)))
    figures = (chart(title, models, scenario, palette) for chart in (cache_sizes, cache_growth))
    elements.draw_in_pairs(replace(figure, notes=notes) for figure in figures)
    if is_clicked:
        _save_sizes(title, models, scenario)


def show(gallery: Gallery | None, selections: Selections) -> None:
    known: dict[str, Callable[[], Architecture]]
    known = {name: partial(from_preset, name) for name in PRESET_NAMES}
    for suite in gallery.catalog.suites.values() if gallery else ():
        assert gallery
        for scale, keys in suite.settings["scales"].items():
            if "model" in keys:
                known[f"{suite.name}: {scale}"] = partial(_released, gallery, suite, scale)
            elif keys.get("context"):  # without one, it is for encoders, which have no cache
                known[f"{suite.name}: {scale}"] = partial(from_scale, keys, scale)
    with st.container(horizontal=True):
        with st.container(width=220):
            name = selections.one("Model", "model", [CONFIG, *known], PRESET_NAMES[0])
        context = selections.text("Context (tokens)", "context", "32768")
        dtype = selections.one("Cache dtype", "dtype", list(CACHE_ELEMENT_BYTES), "bfloat16")
        batch = selections.text("Batch", "batch", "1", hint="1")
        with st.container(width=380):
            hint = "q5_1, or {keep: 1024, evict: snapkv}"
            typed = selections.text("Another variant", "variant", hint=hint)
    with st.container(horizontal=True):
        amounts = {
            key: selections.text(label, key, default, hint).strip() or None
            for key, (label, default, hint) in _AMOUNTS.items()
        }
    model = _from_visitor(selections) if name == CONFIG else known[name]()
    if model is None:
        elements.write("notice", "The file is only read. No code that it names is run.")
        return
    if name != CONFIG and model.name != RELEASED:
        name, model = f"{name} with mha", replace(model, name="mha")
    scenario = Scenario.parse(
        {"context": context, "dtype": dtype, "batch": batch.strip() or 1} | amounts
    )
    palette = gallery.palette if gallery else Palette()
    named = {model.name: model}
    with elements.explained(), located("Another variant"):
        entries = [typed_variant(typed)] if typed.strip() else []
        for each in other_variants(model, entries, context=scenario.context):
            named.setdefault(each.name, each)
    for each in other_variants(model, context=scenario.context):
        named.setdefault(each.name, each)
    with st.container(key="sizes"):
        _show_sizes(model.name if name == CONFIG else name, [*named.values()], scenario, palette)
