"""Chooses among one engine's candidates, and says which runs could still change that choice.

Each stage has windows of its own. Candidates are screened on the first, close ones are decided on
the second, and the winner is reported on the third. A contest has no state but the results so far.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from orchestrator.analysis.metrics import KL
from orchestrator.analysis.statistics import Estimate
from orchestrator.shrink.candidates import TRANSFORMERS, Candidate, uncovered
from orchestrator.store.reader import Run

SCREEN, DECIDE, REPORT = "screen", "decide", "text"
CLOSE = 1.3  # a candidate with more than this times the least KL is dropped
OBVIOUS_GAIN = 10  # times less KL, which counts even where one window gives no interval
SLIGHTLY_LARGER = 1.2  # times the budget
# A model that rounds well stays under this KL at these bits. Each further bit halves the limit.
USUAL_KL, USUAL_BITS = 0.05, 4.5
REFUSAL = re.compile(r"(the model|[\w-]+) cannot be (balanced|fitted|scored):")

Stage = Mapping[str, Run]
"""The runs on some windows, by variant."""


def _by_window(run: Run) -> list[float]:
    score = next(each for each in run.scores if each.metric == KL.column)
    return score.items or [score.value]


def _of_engines(candidates: Sequence[Candidate]) -> list[Candidate]:
    return [each for each in candidates if each.engine != TRANSFORMERS]


@dataclass(frozen=True)
class Contest:
    candidates: Sequence[Candidate]
    choosing: Sequence[Stage]
    """The stages whose windows choose the winner."""
    report: Stage
    budget: float = math.inf
    max_kl: float | None = None

    def runs(self, *candidates: Candidate) -> list[Run]:
        """Return the first one's choosing runs, in the stages that all of them have finished."""
        shared = (s for s in self.choosing if all(each.name in s for each in candidates))
        return [stage[candidates[0].name] for stage in shared]

    def kl(self, *candidates: Candidate) -> float:
        """Return the first one's KL, on the choosing windows that all of them have in common."""
        runs = self.runs(*candidates)
        return fmean([run.kl or 0 for run in runs], [run.scored_tokens or 1 for run in runs])

    @cached_property
    def lost(self) -> dict[Candidate, Run]:
        """The candidates with a run that has no result."""
        stages = (*self.choosing, self.report)
        runs = ((each, stage.get(each.name)) for each in self.candidates for stage in stages)
        return {each: run for each, run in runs if run and run.status != "done"}

    @cached_property
    def refused(self) -> dict[Candidate, Run]:
        """Those of them that need more than a format, which the model will never take."""
        return {
            e: run for e, run in self.lost.items() if e.needs and REFUSAL.match(run.error or "")
        }

    @cached_property
    def screened(self) -> list[Candidate]:
        return [e for e in self.candidates if e.name in self.choosing[0] and e not in self.lost]

    def twin(self, balanced: Candidate) -> Candidate:
        """Return the same setting with the released weights, or else `balanced` itself."""
        plain = balanced.model.replace(balanced=False)
        same = (e for e in self.candidates if e.model == plain and e not in self.lost)
        return next(same, balanced)

    def gains(self, candidate: Candidate, hopeful: bool = False) -> bool:
        """Whether it needs no balancing, or gains by that both much and significantly.

        With `hopeful`, it is enough that the windows to come may still show that.
        """
        if (twin := self.twin(candidate)) is candidate:
            return not candidate.model.balanced
        runs = self.runs(candidate, twin), self.runs(twin, candidate)
        if not runs[0]:
            return hopeful
        if CLOSE * self.kl(candidate, twin) >= self.kl(twin, candidate):
            return False
        # A window's KL is a multiple of how hard the window is, so pairs are compared by ratio.
        ours, theirs = ([math.log(max(x, 1e-12)) for r in e for x in _by_window(r)] for e in runs)
        ratio = Estimate.of([a - b for a, b in zip(ours, theirs, strict=True)])
        assert ratio
        is_significant = (
            -ratio.mean > math.log(OBVIOUS_GAIN) if ratio.high is None else ratio.high < 0
        )
        return is_significant or (hopeful and len(runs[0]) < len(self.choosing))

    def _is_within_cost(self, candidate: Candidate, hopeful: bool) -> bool:
        """The last windows choose nothing, but a candidate that fails on them is out."""
        assert self.max_kl
        reported = self.report.get(candidate.name)
        if reported and (reported.kl or 0) > self.max_kl:
            return False
        is_open = hopeful and len(self.runs(candidate)) < len(self.choosing)
        return self.kl(candidate) <= self.max_kl * (CLOSE if is_open else 1)

    def ranked(self, among: Sequence[Candidate], hopeful: bool = False) -> list[Candidate]:
        """Return those that can still win, with the best first."""
        left = [e for e in among if e.cache_bytes <= self.budget and self.gains(e, hopeful)]
        if self.max_kl:
            left = [each for each in left if self._is_within_cost(each, hopeful)]
            left.sort(key=lambda e: (e.cache_bytes, e.model.balanced, bool(e.slowdown), self.kl(e)))
            return left[:1]
        for _ in self.choosing if left else ():  # those that stay may share more windows
            kl = {each: self.kl(each, *left) for each in left}
            least = min(kl.values())
            # A slow setting is not worth a gain that is too small to matter.
            fast = [each for each in left if not each.slowdown and kl[each] <= least + KL.margin]
            left = sorted(fast or left, key=kl.__getitem__)
            left = [each for each in left if kl[each] <= CLOSE * kl[left[0]]]
        return sorted(left, key=lambda each: each.model.balanced)

    @cached_property
    def winner(self) -> Candidate | None:
        return next(iter(self.ranked(self.screened)), None)

    def _rounds_badly(self, candidate: Candidate) -> bool:
        usual = USUAL_KL / 2 ** (min(candidate.bits) - USUAL_BITS)
        return self.kl(candidate) > usual + 2 * (self.runs(candidate)[0].kl_floor or 0)

    def _for_budget(self, offered: Sequence[Candidate]) -> list[Candidate]:
        """Return the finest that fit, the finest that are fast, and those that just miss."""
        fitting = [each for each in offered if each.cache_bytes <= self.budget]
        if not fitting:
            smallest = min(each.cache_bytes for each in offered)
            return [e for e in offered if e.cache_bytes == smallest and not e.model.balanced]
        # Our own caches come in so many sizes that none which just misses can be far better.
        near = (e for e in _of_engines(offered) if e.cache_bytes <= SLIGHTLY_LARGER * self.budget)
        return [
            *uncovered(fitting),
            *uncovered(each for each in fitting if not each.slowdown),
            *(each for each in uncovered(near) if each.bits[0] == max(each.bits)),
        ]

    def _for_cost(self, offered: Sequence[Candidate]) -> list[Candidate]:
        """Return the fast ones, and after them one that halves the sizes which are still open."""
        offered = [each for each in offered if each not in self.screened]
        if fast := [each for each in _of_engines(offered) if not each.slowdown]:
            return fast
        failed = [each for each in self.screened if not self._is_within_cost(each, hopeful=True)]
        failed += [each for each in self.screened if not self.gains(each, hopeful=True)]
        leaders = self.ranked(self.screened, hopeful=True)
        size = leaders[0].cache_bytes if leaders else math.inf
        left = [e for e in offered if e.cache_bytes < size and not any(f.covers(e) for f in failed)]
        return sorted(left, key=lambda e: (e.cache_bytes, e.bits[0]))[len(left) // 2 :][:1]

    def _to_screen(self) -> list[Candidate]:
        plain = [e for e in self.screened if not e.model.balanced]
        may_help = any(map(self._rounds_badly, plain if self.max_kl else self.ranked(plain)[:1]))
        # What made one run fail, such as a model that cannot be balanced, would fail its like too.
        offered = [e for e in self.candidates if not any(e.needs >= x.needs for x in self.lost)]
        if not (offered := [each for each in offered if may_help or not each.model.balanced]):
            return []
        wanted = self._for_cost(offered) if self.max_kl else self._for_budget(offered)
        return [each for each in dict.fromkeys(wanted) if each.name not in self.choosing[0]]

    def _to_decide(self) -> list[Candidate]:
        leaders = self.ranked(self.screened, hopeful=True)
        kl = [self.kl(each) for each in leaders]
        if not leaders or any(each.model.balanced for each in leaders):
            return [*leaders, *map(self.twin, leaders)]
        is_close = CLOSE * kl[0] > self.max_kl if self.max_kl else kl[1:] and max(kl) > KL.margin
        return leaders if is_close else []

    def next_runs(self) -> list[tuple[str, Candidate]]:
        """Return the stage and the candidate of each run to make next, or none at the end."""
        if wanted := self._to_screen():
            return [(SCREEN, each) for each in wanted]
        for task, stage in zip((SCREEN, DECIDE), self.choosing, strict=False):
            if wanted := [each for each in self._to_decide() if each.name not in stage]:
                return [(task, each) for each in dict.fromkeys(wanted)]
        return (
            [(REPORT, self.winner)] if self.winner and self.winner.name not in self.report else []
        )
