"""Says in words how many key tokens and questions the measures of long contexts rest on."""

from orchestrator.analysis.comparison import Comparison, VariantResult
from orchestrator.analysis.metrics import RETRIEVAL
from orchestrator.analysis.number_format import counted

FEW_KEY_TOKENS = 50


def retrieval_in_words(result: VariantResult) -> str:
    """Return what a variant keeps of the released model's retrieval, as a clause."""
    run, kept = result.run, result.estimate(RETRIEVAL)
    if run.status != "done":
        return f"has no result for retrieval ({run.status.replace('_', ' ')})"
    if not (kept and run.retrieval_questions):
        return "has no figure for retrieval, since the released model gets no question right"
    right = round(kept.mean / 100 * run.retrieval_questions)
    interval = "" if kept.low is None else f", {kept.low:.0f}% to {kept.high:.0f}%"
    return (
        f"keeps {right} of the {counted(run.retrieval_questions, 'answer')} that the released "
        f"model gets right ({kept.mean:.0f}%{interval})"
    )


def counts_in_words(comparison: Comparison) -> list[str]:
    """Return a sentence on the key tokens, or on the questions that count, if there are any."""
    for run in (run for each in comparison.results for run in each.runs if run.model):
        if run.key_tokens is not None:
            among = f"{run.key_tokens:,} of the {run.scored_tokens:,} scored tokens"
            caveat = ""
            if run.key_tokens == 0:
                caveat = ", so there is no KL on them"
            elif run.key_tokens < FEW_KEY_TOKENS:
                caveat = ". With so few, an interval of their KL may be too narrow"
            return [f"Key tokens, which need the long context, are {among}{caveat}."]
        if run.retrieval_questions is not None:
            among = f"{run.retrieval_questions:,} of the {run.scored_tokens:,} questions"
            use = "retrieval counts only those"
            if not run.retrieval_questions:
                use = "they say nothing about a variant"
            return [f"The released model gets {among} right, so {use}."]
    return []
