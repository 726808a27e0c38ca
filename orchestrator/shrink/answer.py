"""The answer of `shrink`: the best way within a budget, what it costs, and how fast it decodes."""

from collections.abc import Sequence

from orchestrator.analysis.comparison import VariantResult, compare, speed_notes
from orchestrator.analysis.cost_axes import cache_axis
from orchestrator.analysis.display import format_interval
from orchestrator.analysis.metrics import KL, PERPLEXITY, Metric
from orchestrator.analysis.speed_ratio import ratio_in_words, speed_ratio
from orchestrator.analysis.tradeoff import TradeOff
from orchestrator.store.reader import Reader, Run


def _by_variant(
    reader: Reader, runs: Sequence[Run], metric: Metric | None = None
) -> dict[str, VariantResult]:
    cells = reader.cells(runs[0].suite) if runs else []
    comparisons = compare(runs, cells, metric)
    return {each.run.variant: each for own in comparisons for each in own.results}


def _quality(best: VariantResult) -> str:
    if best.change is None:
        return ""
    interval = format_interval(best.change, PERPLEXITY.change_form)
    change = PERPLEXITY.change_in_words(best.change.mean)
    change += f" (95% interval {interval})" if interval else ""
    same = 100 * (best.means["top_agreement"] or 0)
    return f"It changes perplexity by {change}, and keeps the top choice for {same:.1f}% of tokens."


def _retrieval(best: VariantResult | None, released: VariantResult | None) -> str:
    if not (best and released):
        return ""
    if lost := [each.run for each in (best, released) if not each.samples]:
        status = lost[0].status.replace("_", " ")
        return f"The pass key has no result for {lost[0].variant}: {status}."
    ours, theirs = (round(sum(each.values.values())) for each in (best, released))
    return f"It finds {ours} of {best.samples} pass keys, and the released model {theirs}."


def _speed(best: VariantResult) -> str:
    if not ((ours := best.speed) and ours.tokens_per_second):
        return "Its decode speed was not measured."
    text = f"It decodes {ours.tokens_per_second:,.1f} tokens a second at context {ours.context:,}"
    if ratio := speed_ratio(ours):
        text += f", which is {ratio_in_words(ratio, 'the released model')}"
    if ours.kernel == "plain":
        return f"{text}; it has no fast kernel here, so an engine with one would do better."
    notes = speed_notes(ours)
    return f"{text} ({'; '.join(notes)})." if notes else f"{text}."


def shrinking_answer(reader: Reader, suite: str, budget: str) -> list[str]:
    """Return the answer's sentences. The best variant is the one closest to the released model."""
    runs = reader.runs(suite)
    texts = [run for run in runs if run.task_kind == "language"]
    if not texts:
        return ["The suite scores no text, so there is no answer."]
    texts = [run for run in texts if (run.task, run.scale) == (texts[0].task, texts[0].scale)]
    comparison = compare(texts, [], KL)[0]
    axis = cache_axis(reader, comparison, None, "bfloat16")
    tradeoff = TradeOff(comparison, axis, axis.budget(budget, texts[0].baseline))
    if tradeoff.best is None:
        return [tradeoff.sentence, *tradeoff.warnings]
    results, baseline = _by_variant(reader, texts), texts[0].baseline
    keys = _by_variant(
        reader, [run for run in runs if run.task_kind == "pass-key" and run.scale == texts[0].scale]
    )
    best = results[tradeoff.best]
    sentences = [
        tradeoff.sentence,
        _quality(best),
        _retrieval(keys.get(tradeoff.best), keys.get(baseline)),
        _speed(best),
    ]
    return [*filter(None, sentences), *tradeoff.warnings, *comparison.rounding_notes]
