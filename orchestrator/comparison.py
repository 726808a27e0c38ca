"""Stored runs as comparisons. The terminal and the dashboard both show exactly these."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from orchestrator.statistics import Estimate, paired_difference, pareto_front
from orchestrator.store.reader import Cell, Run


@dataclass(frozen=True)
class Standing:
    """One variant at its selected rate. Means are over the seeds that finished."""

    run: Run
    """Any one of its runs, for the labels and costs that they share."""
    seeds: int
    perplexity: Estimate | None
    """The exponential of the mean loss."""
    change: Estimate | None
    """Perplexity against the baseline, paired by seed, in per cent."""
    bits_per_byte: float | None
    accuracy: float | None
    on_front: bool
    speed: Cell | None
    notes: tuple[str, ...]

    @property
    def verdict(self) -> str:
        if self.run.variant == self.run.baseline:
            return "baseline"
        if self.change is None:
            return "no pair" if self.seeds else "no result"
        if self.change.low is None or self.change.high is None:
            return "one seed"
        if self.change.low > 0:
            return "worse"
        return "better" if self.change.high < 0 else "not distinguishable"


@dataclass(frozen=True)
class Comparison:
    """The variants of a suite, task and scale that had the same data, budget, dtype and device."""

    standings: list[Standing]

    @property
    def setting(self) -> Run:
        return self.standings[0].run

    @property
    def caption(self) -> str:
        run = self.setting
        text = (
            f"Test split, after {run.train_tokens:,} tokens in {run.dtype} on {run.device}. "
            f"Cache of one sequence at context {run.context:,}, 2 bytes an element. "
            f"Intervals are 95% over seeds; changes are paired against {run.baseline}."
        )
        cell = next((each.speed for each in self.standings if each.speed), None)
        if cell:
            threads = f", {cell.threads} threads" if cell.device == "cpu" else ""
            text += (
                f" Decode at context {cell.context:,}, batch {cell.batch}, in {cell.dtype} on "
                f"{cell.device_name}{threads}."
            )
        return text


def speed_notes(cell: Cell) -> list[str]:
    """Why a speed should not be taken at face value."""
    if cell.status != "done":
        return [f"decode {cell.status.replace('_', ' ')}"]
    doubts = {
        "noisy timing": cell.noisy,
        "speed is mostly overhead": cell.bound == "overhead",
        "faster than the measured roofline": (cell.roofline_fraction or 0) > 1,
        "plain kernels": "plain" in (cell.kernel or ""),
    }
    return [note for note, applies in doubts.items() if applies]


def _headline_cells(cells: Sequence[Cell], run: Run) -> dict[str, Cell]:
    """One cell for all variants: the largest of those that the most variants finished."""
    mine = [cell for cell in cells if (cell.scale, cell.vocab) == (run.scale, run.vocab)]
    done = Counter((cell.context, cell.batch) for cell in mine if cell.status == "done")
    best = max(done, key=lambda size: (done[size], size), default=None)
    return {cell.variant: cell for cell in mine if (cell.context, cell.batch) == best}


def _losses(runs: Sequence[Run]) -> dict[int, float]:
    return {run.seed: run.loss for run in runs if run.selected and run.loss is not None}


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _run_notes(runs: Sequence[Run]) -> list[str]:
    unfinished = Counter(run.status for run in runs if run.status != "done")
    notes = [f"{n} of {len(runs)} {status.replace('_', ' ')}" for status, n in unfinished.items()]
    rates = {run.lr for run in runs}
    chosen = {run.lr for run in runs if run.selected and run.status == "done"}
    if len(rates) > 1 and chosen & {min(rates), max(rates)}:
        notes.append(f"best rate {min(chosen):g} is at the edge of the sweep")
    return notes


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # two far-apart seeds can give an enormous upper bound


def _front(variants: dict[str, list[Run]], losses: dict[str, dict[int, float]]) -> set[str]:
    """On the seeds that all have, if any, so that missing an unlucky seed is no advantage."""
    finished = {name: own for name, own in losses.items() if own}
    common = set.intersection(*map(set, finished.values())) if finished else set()
    return pareto_front(
        {
            name: (variants[name][0].cache_bytes, fmean(own[seed] for seed in common or own))
            for name, own in finished.items()
        }
    )


def _comparison(variants: dict[str, list[Run]], cells: Sequence[Cell]) -> Comparison:
    setting = next(iter(variants.values()))[0]
    losses = {name: _losses(runs) for name, runs in variants.items()}
    front = _front(variants, losses)
    speeds, standings = _headline_cells(cells, setting), []
    for name, runs in variants.items():
        selected, speed = [run for run in runs if run.selected] or runs[:1], speeds.get(name)
        loss = Estimate.of(list(losses[name].values()))
        difference = paired_difference(losses[name], losses.get(setting.baseline, {}))
        if difference and name == setting.baseline:
            difference = Estimate(0.0)
        standings.append(
            Standing(
                run=selected[0],
                seeds=len(losses[name]),
                perplexity=loss and loss.through(_exp),
                change=difference and difference.through(lambda nats: 100 * (_exp(nats) - 1)),
                bits_per_byte=_mean([run.bits_per_byte for run in runs if run.selected]),
                accuracy=_mean([run.accuracy for run in runs if run.selected]),
                on_front=name in front,
                speed=speed,
                notes=(*_run_notes(runs), *(speed_notes(speed) if speed else ())),
            )
        )
    return Comparison(standings)


def compare(runs: Sequence[Run], cells: Sequence[Cell]) -> list[Comparison]:
    """`runs` and `cells` are those of one suite."""
    groups: dict[tuple[str, ...], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        groups[run.task, run.scale, run.comparison_id][run.variant].append(run)
    return [_comparison(variants, cells) for variants in groups.values()]
