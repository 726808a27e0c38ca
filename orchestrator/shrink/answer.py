"""The answer for each engine: its best setting, what that costs, its traps, and what to paste."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from orchestrator.analysis.budgets import more_digits
from orchestrator.analysis.comparison import VariantResult
from orchestrator.analysis.cost_axes import decode_in_words
from orchestrator.analysis.display import format_bytes, format_estimate
from orchestrator.analysis.long_context import retrieval_in_words
from orchestrator.analysis.metrics import KL, PERPLEXITY, RETRIEVAL, Metric
from orchestrator.analysis.number_format import counted
from orchestrator.analysis.speed_ratio import ratio_in_words, speed_ratio, speed_verdict
from orchestrator.analysis.statistics import estimate_columns
from orchestrator.shrink.candidates import (
    CONVERSION,
    TITLES,
    TRANSFORMERS,
    Candidate,
    offered_variants,
    read_budget,
    why_none,
)
from orchestrator.shrink.contest import SLIGHTLY_LARGER, Contest
from orchestrator.shrink.evidence import Evidence
from orchestrator.shrink.recipes import commands_for, flags_of
from orchestrator.sizing.engines import VLLM
from orchestrator.store.connection import locate
from orchestrator.store.reader import Reader
from orchestrator.suite.question import Question
from orchestrator.units import BYTE_UNITS
from workers.errors import headline, located

DAMAGED_KL = 0.1  # about a tenth more perplexity
DAMAGED_RETRIEVAL = 0.8  # the share kept of the released model's right answers
FAR_BETTER = 3  # times less KL


def _kl(nats: float, limit: float | None = None) -> str:
    """Write three digits, or as many more as it takes to show on which side of `limit` it is."""
    rounded = (float(f"{nats:.{digits}g}") for digits in range(3, 18))
    shown = next(each for each in rounded if not limit or (each > limit) == (nats > limit))
    return f"{shown:.12f}".rstrip("0").rstrip(".")


@dataclass(frozen=True)
class Line:
    """The answer for one engine."""

    engine: str
    evidence: Evidence
    question: Question
    contest: Contest

    def _result(self, metric: Metric) -> VariantResult | None:
        """The winner's result on the windows that did not choose it, if it ran on those."""
        if not (winner := self.contest.winner):
            return None
        stages = self.evidence.report, *([*each.values()] for each in self.evidence.choosing[::-1])
        return next(filter(None, (self.evidence.result(e, winner.name, metric) for e in stages)))

    @cached_property
    def _cost(self) -> VariantResult | None:
        return self._result(KL)

    @cached_property
    def _perplexity(self) -> VariantResult | None:
        return self._result(PERPLEXITY)

    @cached_property
    def _retrieval(self) -> VariantResult | None:
        winner, evidence = self.contest.winner, self.evidence
        return evidence.result(evidence.retrieval, winner.name, RETRIEVAL) if winner else None

    @property
    def _is_confirmed(self) -> bool:
        return bool(self._cost and self._cost.run not in self.contest.runs(self._best))

    @property
    def _best(self) -> Candidate:
        assert self.contest.winner
        return self.contest.winner

    def _bytes(self, size: float) -> str:
        """Write a size with enough digits that none outside the budget reads as the budget."""
        budget = self.contest.budget
        outside = {e.cache_bytes for e in self.contest.screened if e.cache_bytes > budget}
        more = more_digits(budget, outside, format_bytes, BYTE_UNITS) if outside else 0
        return format_bytes(size, more)

    def _sized(self, candidate: Candidate) -> str:
        size = candidate.cache_bytes
        return f"{candidate.name} ({self._bytes(size)}, {size / self.evidence.whole:.1%})"

    def _against_best(self, other: Candidate) -> str:
        theirs, ours = self.contest.kl(other, self._best), self.contest.kl(self._best, other)
        against = f"against {_kl(ours)} for {self._best.name}"
        return f"{self._sized(other)} had a KL of {_kl(theirs)}, {against}"

    @property
    def _limit(self) -> str:
        budget, most = self.contest.budget, self.contest.max_kl
        limits = [f"{self._bytes(budget)} of cache"] if budget < math.inf else []
        limits += [f"a KL of {most:g}"] if most else []
        return f"within {' and '.join(limits)}" if limits else "with no budget"

    @property
    def _without_winner(self) -> str:
        contest, released = self.contest, self.evidence.released.model
        if measured := contest.screened:
            nearest = min(
                measured, key=lambda e: (0 if contest.max_kl else e.cache_bytes, contest.kl(e))
            )
            last = contest.report.get(nearest.name)
            kl = max(contest.kl(nearest), (last and last.kl) or 0)
            return (
                f"no setting that was measured is {self._limit}. The nearest is "
                f"{self._sized(nearest)}, with a KL of {_kl(kl, contest.max_kl)}."
            )
        offers = offered_variants(released, self.engine)
        if any(each["name"] != "f16" and "balance" not in each for each in offers):
            return "none of its settings has a result here."
        return f"it has no smaller cache for this model, because {why_none(released, self.engine)}."

    @property
    def sentence(self) -> str:
        if not (self._cost and self._cost.quality and self._perplexity):
            return f"{TITLES[self.engine]}: {self._without_winner}"
        kl, change, most = self._cost.quality, self._perplexity.change, self.contest.max_kl
        cost = f"its KL is {_kl(kl.mean, most)}"
        if kl.low is not None and kl.high is not None:
            cost += f" (95% interval {_kl(max(0, kl.low))} to {_kl(kl.high, most)})"
        if change:
            mean, low, high = format_estimate(change, PERPLEXITY.change_form)
            cost += f", and it changes perplexity by {PERPLEXITY.with_unit(mean)}"
            cost += f" ({low} to {high})" if low else ""
        windows = counted(self._cost.samples, "window")
        chose = "did not choose" if self._is_confirmed else "also chose"
        speed = decode_in_words(self._cost, self._best.layout, self._best.context)
        found = self._retrieval
        retrieval = f"It {retrieval_in_words(found)}" if found else "Its retrieval was not measured"
        return (
            f"{TITLES[self.engine]}: {self._limit}, the best is {self._sized(self._best)}. On "
            f"{windows} of up to {self._cost.run.context:,} tokens that {chose} it, {cost}. "
            f"{retrieval}. Speed: {speed}."
        )

    def _damage(self, cost: VariantResult) -> Iterator[str]:
        most, kl = self.contest.max_kl, cost.quality
        if (cost.run.kl or 0) > DAMAGED_KL:
            way_out = "Allow a larger cache"
            if CONVERSION in self._best.needs and not cost.run.train_tokens:
                way_out = "Recover it with `train` in the suite, or use another engine"
            yield f"Even this is badly damaged: its KL is over {DAMAGED_KL}. {way_out}."
        kept = self._retrieval.run.retrieval if self._retrieval else None
        if kept is not None and kept < DAMAGED_RETRIEVAL:
            yield f"It loses {1 - kept:.0%} of the answers that need retrieval."
        if most and kl and (kl.high or 0) > most:
            yield f"Its interval reaches past {most:g}, so on other text it may lose more."
        if cost.run.context < self._best.context:
            yield f"At context {self._best.context:,}, it may lose more than was measured."
        if cost.is_rounding_noise:
            yield "Its KL is mostly rounding noise of bfloat16."

    def _alternatives(self, cost: VariantResult) -> Iterator[str]:
        contest, best = self.contest, self._best
        size = best.cache_bytes if contest.max_kl else contest.budget
        # Once the winner has shown that the model needs balancing, no other has to show it again.
        others = [each for each in contest.screened if best.model.balanced or contest.gains(each)]
        others.sort(key=lambda each: each.cache_bytes)
        for each in (e for e in others if size < e.cache_bytes <= SLIGHTLY_LARGER * size):
            if FAR_BETTER * contest.kl(each, best) < contest.kl(best, each):
                fast = ", and is not slow" if best.slowdown and not each.slowdown else ""
                yield f"A slightly larger cache is far better{fast}: {self._against_best(each)}."
                break
        if best.slowdown:
            fast_ones = [e for e in others if not e.slowdown and e.cache_bytes <= contest.budget]
            if contest.max_kl:
                fast_ones = [each for each in fast_ones if contest.kl(each) <= contest.max_kl]
            else:
                fast_ones.sort(key=lambda each: contest.kl(each, best))
            instead = (f"Of those that are not slow, {self._against_best(e)}." for e in fast_ones)
            yield f"{best.slowdown} {next(instead, '')}".strip()
        ratio = cost.speed and not best.model.cache and speed_ratio(cost.speed)
        if ratio and speed_verdict(ratio) == "slower":
            yield f"On our kernels it decodes {ratio_in_words(ratio, 'the released model')}."

    @property
    def warnings(self) -> list[str]:
        found = [*self._damage(self._cost), *self._alternatives(self._cost)] if self._cost else []
        if (best := self.contest.winner) and best.fault:
            found.append(best.fault)
        for candidate, run in self.contest.lost.items():
            if candidate not in self.contest.refused:
                found.append(
                    f"{candidate.name} is left out: {headline(run.error) or run.status}. So the "
                    "search may have stopped early; run the same command again."
                )
        return found

    @property
    def notes(self) -> list[str]:
        contest, best, found = self.contest, self.contest.winner, []
        refusals = (headline(run.error) for run in contest.refused.values())
        found += [f"Some settings are left out, because {e}." for e in dict.fromkeys(refusals)]
        if best and best.model.balanced:
            found.append(f"It needs balanced weights: {self._against_best(contest.twin(best))}.")
        elif best and any(each.model.balanced for each in contest.screened):
            found.append("Balancing was tried, and gave no setting that is significantly better.")
        if best and self.engine == VLLM.name:
            found.append(f"This follows the source of vLLM {VLLM.version}, and was not run in it.")
        elif best and self.engine == TRANSFORMERS:
            found += self._notes_on_own_cache() if best.model.cache else []
        elif self._cost and self._cost.run.kl_second_half is not None:
            half = _kl(self._cost.run.kl_second_half)
            found.append(f"llama-perplexity scores second halves of windows; ours have {half}.")
        return found

    def _notes_on_own_cache(self) -> Iterator[str]:
        best = self._best
        yield f"Its cache is {best.model.cache}. qkvbench.Cache saves memory, and not time."
        if shared := best.layout.shared_bytes():
            yield f"All sequences share another {format_bytes(shared)} of fitted matrices."

    @property
    def _run_and_store(self) -> tuple[str, str]:
        assert self._cost
        return self._cost.run.run_id, str(locate(self.evidence.reader.db))

    @property
    def commands(self) -> list[str]:
        if not self._cost:
            return []
        asked, location = self.evidence.asked or self.question, self.evidence.released.location
        return list(commands_for(self._best, location, asked, *self._run_and_store))

    @property
    def record(self) -> dict[str, Any]:
        """Its figures and its texts, for a program. Without a winner, the figures are None."""
        best, cost, retrieval = self.contest.winner, self._cost, self._retrieval
        kl = cost.quality.through(lambda nats: max(0, nats)) if cost and cost.quality else None
        kept = retrieval.estimate(RETRIEVAL) if retrieval else None
        change = self._perplexity.change if self._perplexity else None
        return {
            "engine": self.engine,
            "variant": best and best.name,
            "balanced": best and best.model.balanced,
            "run_id": cost and cost.run.run_id,
            "cache_bytes": best and best.cache_bytes,
            "cache_share": best and best.cache_bytes / self.evidence.whole,
            "shared_cache_bytes": best and best.layout.shared_bytes(),
            "cache_read_bytes": best and best.layout.read_bytes(best.context),
            **estimate_columns(kl, "kl"),
            **estimate_columns(change, "perplexity_change"),
            **estimate_columns(kept, "retrieval"),
            "retrieval_questions": retrieval and retrieval.run.retrieval_questions,
            "confirmed": self._is_confirmed,
            "flags": best and flags_of(best, *self._run_and_store),
            "sentence": self.sentence,
            "warnings": self.warnings,
            "notes": self.notes,
            "commands": self.commands,
        }


def lines_of(evidence: Evidence, question: Question) -> list[Line]:
    """Answer for the engine that is asked about, or else for all that the suite tries."""
    with located("budget"):
        typed = question.budget.strip()
        budget = read_budget(typed, evidence.whole, evidence.candidates) if typed else math.inf
    engines = [name for name in TITLES if evidence.asked or evidence.variants_of(name)]
    if engine := question.engine or (evidence.asked and evidence.asked.engine):
        engines = [engine]
    report, lines = {run.variant: run for run in evidence.report}, []
    for name in engines:
        own = [each for each in evidence.candidates if each.engine == name]
        contest = Contest(own, evidence.choosing, report, budget, question.max_kl)
        lines.append(Line(name, evidence, question, contest))
    return lines


class Answer(str):
    """The answer as text. `engines` has each engine's record, as `--format json` prints it."""

    __slots__ = ("engines",)
    engines: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, reader: Reader, suite: str) -> Self:
        """Answer the question of a suite that `shrink` wrote."""
        evidence = Evidence.around(reader, reader.runs(suite)[0])
        assert evidence
        assert evidence.asked
        engines = {line.engine: line.record for line in lines_of(evidence, evidence.asked)}
        paragraphs = (
            [
                each["sentence"],
                *(f"Warning: {text}" for text in each["warnings"]),
                *each["notes"],
                *(f"    {command}" for command in each["commands"]),
            ]
            for each in engines.values()
        )
        answer = cls("\n\n".join(map("\n".join, paragraphs)))
        answer.engines = engines
        return answer
