"""Comparisons and timings in words and rounded figures, for the terminal and the pages."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple

from orchestrator.analysis.comparison import Comparison, VariantResult
from orchestrator.analysis.long_context import counts_in_words
from orchestrator.analysis.metrics import (
    KL,
    KL_KEY_TOKENS,
    KL_P99,
    RETRIEVAL_CHAINS,
    RETRIEVAL_KEYS,
    SAME_TOP,
    SEQUENCES,
)
from orchestrator.analysis.number_format import form_of_interval, format_number
from orchestrator.analysis.samples import what_varies
from orchestrator.analysis.speed_ratio import format_ratio, speed_ratio, speed_verdict
from orchestrator.analysis.statistics import Estimate
from orchestrator.analysis.timed_cells import decode_conditions, speed_notes
from orchestrator.store.reader import DecodeResult, Run, ServingResult, round_names
from orchestrator.suite.match import NOTHING_CHOSEN
from workers.spec.hosted import not_timed

KEPT, SHARED = "after compression", "shared matrices"


def format_bytes(size: float | None, more_digits: int = 0) -> str:
    if size is None:
        return ""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if float(number := f"{size:.{4 + more_digits}g}") < 1024:
            return f"{number} {unit}"
        size /= 1024
    return f"{size:,.{1 + more_digits}f} TiB"


def format_count(count: float, more_digits: int = 0) -> str:
    """Format a count with three significant digits and a metric prefix, such as 306M."""
    form = f".{3 + more_digits}g"
    count = float(format(count, form))
    for prefix in ("", "k", "M", "G", "T"):
        if count < 1000:
            return f"{count:{form}}{prefix}"
        count /= 1000
    return f"{count:{form}}P"


def format_speed(speed: float | None, more_digits: int = 0) -> str:
    """Format tokens a second with at least three significant digits."""
    if not speed:
        return format_number(speed, ".0f")
    return f"{speed:,.{max(0, 2 - math.floor(math.log10(speed))) + more_digits}f}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_estimate(estimate: Estimate | None, form: str) -> tuple[str, str, str]:
    """Return the mean and both ends, with as many digits as the verdict beside them needs."""
    if estimate is None:
        return "", "", ""
    form = form_of_interval(estimate.low, estimate.high, form)
    mean, low, high = (format_number(value, form) for value in astuple(estimate))
    return mean, low, high


def format_interval(estimate: Estimate | None, form: str) -> str:
    _, low, high = format_estimate(estimate, form)
    return low and f"{low} to {high}"


def without_empty_columns(rows: Sequence[dict[str, str]]) -> list[dict[str, str]]:
    used = {name for row in rows for name, text in row.items() if text}
    return [{name: text for name, text in row.items() if name in used} for row in rows]


def quality_columns(result: VariantResult, speeds: Mapping[str, str]) -> dict[str, str]:
    """Return the columns of a variant's row that follow its cost, with `speeds` among them."""
    metric, means, quality, change = result.metric, result.means, result.quality, result.change
    paired = change if result.difference else None
    row = {
        metric.label: format_estimate(quality, metric.form)[0],
        f"change {metric.change_unit}": format_estimate(paired, metric.change_form)[0],
        "95% interval": format_interval(change, metric.change_form),
        "verdict": result.verdict,
    }
    for each in (KL, KL_P99, KL_KEY_TOKENS, SAME_TOP, SEQUENCES, RETRIEVAL_KEYS, RETRIEVAL_CHAINS):
        mean = means[each.column]
        row.setdefault(each.label, format_number(mean and each.shown(mean), each.form))
    solved = format_number(means["steps_to_99"], ",.0f") or "not all"
    return row | {
        "steps to 99%": solved if row[SEQUENCES.label] else "",
        **speeds,
        f"{result.run.unit}s": f"{result.samples:,}",
        "left out": result.lost if result.samples else "",
    }


def cache_columns(most: int, kept: int, shared: int) -> dict[str, str]:
    """Return the columns that follow a cache. They are empty for most variants."""
    return {KEPT: format_bytes(kept if kept < most else None), SHARED: format_bytes(shared or None)}


def cache_notes(rows: Collection[Mapping[str, str]]) -> list[str]:
    """Return a sentence on each of the `cache_columns` that these rows use."""
    notes = {
        KEPT: "A cache counts the most that it holds, which is before a prompt is compressed.",
        SHARED: "A fitted format's matrices serve all sequences, so no cache counts them.",
    }
    return [note for column, note in notes.items() if any(row[column] for row in rows)]


def _result_row(result: VariantResult) -> dict[str, str]:
    run, speed = result.run, result.speed
    speeds = {
        "decode tok/s": format_speed(speed.tokens_per_second if speed else None),
        "speed ratio": format_ratio(speed_ratio(speed) if speed else None),
    }
    return {
        "variant": run.variant,
        "front": "*" if result.on_front else "",
        "cache": format_bytes(run.cache_bytes) if run.has_cache else "",
        "of it, source": format_bytes(run.source_cache_bytes or None),
        **cache_columns(run.cache_bytes, run.kept_cache_bytes, run.shared_cache_bytes),
        "parameters": "" if run.has_cache else f"{run.parameters:,}",
        "MACs": "" if run.has_cache else f"{run.macs:,}",
    } | quality_columns(result, speeds)


def comparison_rows(comparison: Comparison) -> list[dict[str, str]]:
    return [_result_row(result) for result in comparison.results]


def _answers(comparison: Comparison) -> list[str]:
    """Return the answers that add to a verdict, and the smallest difference that could show."""
    metric, baseline = comparison.metric, comparison.setting.baseline
    if comparison.baseline is None:
        return [f"The baseline, {baseline}, is not in this comparison, so nothing is paired."]
    differences = {e.run.variant: e.difference for e in comparison.results if e.difference}
    answers = grouped_notes(
        {
            name: [] if each.answer == each.verdict else [f"against {baseline}, {each.answer}"]
            for name, each in differences.items()
        }
    )
    sizes = sorted((each.detectable, name) for name, each in differences.items() if each.detectable)
    if sizes:
        (low, first), (high, last) = (
            (metric.size_in_words(size), name) for size, name in (sizes[0], sizes[-1])
        )
        everyone = ", ".join(name for _, name in sizes)
        span = f"{low} ({everyone})" if low == high else f"{low} ({first}) to {high} ({last})"
        answers.append(
            f"The smallest difference from {baseline} that these {comparison.setting.unit}s could "
            f"have shown, four times in five, is about {span}."
        )
    return answers


def lost_notes(comparisons: Sequence[Comparison]) -> list[str]:
    """Return a sentence on the variants whose figures leave out seeds, if there are any."""
    lost = [
        f"for {each.run.variant} on {each.run.task} at {each.run.scale}, {each.lost}"
        for comparison in comparisons
        for each in comparison.results
        if each.lost and each.samples
    ]
    return [f"The figures leave out seeds: {'; '.join(lost)}."] if lost else []


def untimed_notes(runs: Iterable[Run]) -> list[str]:
    """Return a sentence in place of the speeds, for each scale whose backend is not timed."""
    reads: dict[tuple[str, int], dict[str, int]] = {}
    for run in runs:
        if run.backend == "transformers":
            reads.setdefault((run.scale, run.context), {})[run.variant] = run.cache_read_bytes
    return [f"Scale {scale}: {not_timed(own, context)}." for (scale, context), own in reads.items()]


def comparison_caption(comparison: Comparison) -> str:
    run, cost = comparison.setting, "An encoder keeps no cache."
    if run.has_cache:
        source = " and a source as long" if run.source_cache_bytes else ""
        cost = f"Cache of one sequence at context {run.context:,}{source}, 2 bytes an element."
        if any(each.run.cache_format for each in comparison.results):
            cost += " A cache format counts its real bytes."
        runs = (each.run for each in comparison.results)
        own = [cache_columns(r.cache_bytes, r.kept_cache_bytes, r.shared_cache_bytes) for r in runs]
        cost = " ".join([cost, *cache_notes(own)])
    sized = [e.run for e in comparison.results if e.run.matched not in (None, NOTHING_CHOSEN)]
    if chosen := ", ".join(f"{each.variant} ({each.matched})" for each in sized):
        cost += f" Sizes chosen to match the cache: {chosen}."
    paired = "paired" if run.unit == "seed" else f"paired {run.unit} by {run.unit}"
    text = (
        f"{comparison.conditions} {cost} Intervals are 95% over {what_varies(run.unit)}; "
        f"changes are {paired} against {run.baseline}."
    )
    if comparison.chance:
        text += f" Chance is {100 * comparison.chance:.3g}%."
    if level := comparison.context_chance:
        text += f" Guessing among the values in the context gets {100 * level:.3g}%."
    if cell := next((each.speed for each in comparison.results if each.speed), None):
        text += f" {decode_conditions(cell)} Speed ratios are paired by turn."
    return text


def _rounding_notes(comparison: Comparison) -> list[str]:
    """A sentence on the least KL that can be measured, if that is not zero."""
    for run in (run for each in comparison.results for run in each.finished):
        if run.kl_floor:
            return [
                f"In bfloat16, rounding alone gives a KL of about {run.kl_floor:.2g}, and the "
                f"same top choice for {run.top_agreement_ceiling:.1%} of tokens. To measure "
                "smaller differences, set `train.precision: float32`."
            ]
    return []


def comparison_notes(comparison: Comparison) -> list[str]:
    """Return the sentences that must be read with a comparison's table."""
    doubts = grouped_notes({each.run.variant: each.notes for each in comparison.results})
    if len({frozenset(each.values) for each in comparison.results if each.samples}) > 1:
        doubts.append("Each mean is over the variant's own seeds, so compare changes, not means.")
    limits = *_rounding_notes(comparison), *untimed_notes(each.run for each in comparison.results)
    return [*counts_in_words(comparison), *_answers(comparison), *limits, *doubts]


def grouped_notes(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Return each note once, as a sentence that names the variants it is about."""
    about: dict[str, list[str]] = {}
    for variant, own in notes.items():
        for note in own:
            about.setdefault(note, []).append(variant)
    everyone = len(notes)
    return [
        f"{capitalised(note)}: {'all' if len(names) == everyone > 1 else ', '.join(names)}."
        for note, names in about.items()
    ]


def _milliseconds(seconds: float | None) -> str:
    return format_number(seconds and 1e3 * seconds, ",.1f")


def cell_row(cell: DecodeResult) -> dict[str, str]:
    ratio, speed = speed_ratio(cell), format_number(cell.tokens_per_second, ",.1f")
    if isinstance(cell, ServingResult):
        size = {"memory": format_bytes(cell.memory), "sequences": f"{cell.batch:,}"}
        size["total tok/s"] = speed
        measures = {
            "cache": format_bytes(cell.cache_bytes),
            "ms between tokens": _milliseconds(cell.step_seconds_p50),
            "95th percentile": _milliseconds(cell.step_seconds_p95),
        }
    else:
        size = {"batch": str(cell.batch), "decode tok/s": speed}
        measures = {
            "prefill tok/s": format_number(cell.prefill_tokens_per_second, ",.0f"),
            "cache": format_bytes(cell.cache_bytes),
        }
    return {
        "variant": cell.variant,
        "context": f"{cell.context:,}",
        **size,
        "speed ratio": format_ratio(ratio),
        "verdict": speed_verdict(ratio) if ratio else "",
        **measures,
        "peak": format_bytes(cell.peak_bytes),
        "roofline": format_number(cell.roofline_fraction, ".2f"),
        "notes": "; ".join(speed_notes(cell)),
    }


def timing_caption(cell: DecodeResult) -> str:
    method = "Cache and peak are measured, for the whole batch."
    if isinstance(cell, ServingResult):
        method = (
            "Each variant decodes as many sequences of the whole context as fit in the memory "
            "beside its weights. The measured peak also counts working memory."
        )
    return (
        f"In {cell.dtype} on {cell.hardware}. {method} "
        f"A speed ratio is against {cell.baseline}, paired by turn, with its 95% interval."
    )


def rounds_of(cells: Sequence[DecodeResult]) -> dict[str, list[DecodeResult]]:
    """Group the cells by the round that timed them, under the name of that round."""
    rounds: dict[tuple[str, int], list[DecodeResult]] = {}
    for cell in cells:
        rounds.setdefault((cell.scale, cell.vocab), []).append(cell)
    return {name: rounds[key] for key, name in round_names(rounds).items()}
