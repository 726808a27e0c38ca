"""Stored runs as comparisons. The terminal and the dashboard both show exactly these."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from orchestrator.metrics import Metric, metrics_of
from orchestrator.statistics import Estimate, paired_difference, pareto_front
from orchestrator.store.reader import Cell, Run

MEANS = ("bits_per_byte", "accuracy", "sequence_accuracy", "steps_to_99", "bleu", "chance")
TIMED_KINDS = ("language", "recall")


@dataclass(frozen=True)
class Standing:
    """One variant at its selected rate. Means are over the seeds that finished."""

    run: Run
    """Any one of its runs, for the labels and costs that they share."""
    metric: Metric
    by_seed: dict[int, float]
    """The metric's column, as stored."""
    quality: Estimate | None
    """As the metric shows it. Perplexity is the exponential of the mean loss."""
    change: Estimate | None
    """Against the baseline, paired by seed, in the metric's `change_unit`."""
    means: dict[str, float | None]
    on_front: bool
    speed: Cell | None
    notes: tuple[str, ...]

    @property
    def seeds(self) -> int:
        return len(self.by_seed)

    @property
    def verdict(self) -> str:
        if self.run.variant == self.run.baseline:
            return "baseline"
        if self.change is None:
            return "no pair" if self.seeds else "no result"
        if self.change.low is None or self.change.high is None:
            return "one seed"
        if self.change.low <= 0 <= self.change.high:
            return "not distinguishable"
        return "better" if (self.change.low > 0) == self.metric.higher_is_better else "worse"


@dataclass(frozen=True)
class Comparison:
    """The variants of a suite, task and scale that had the same data, budget, dtype and device."""

    standings: list[Standing]

    @property
    def setting(self) -> Run:
        return self.standings[0].run

    @property
    def metric(self) -> Metric:
        return self.standings[0].metric

    @property
    def caption(self) -> str:
        run, cost = self.setting, "An encoder keeps no cache. "
        if run.has_cache:
            source = " and a source as long" if run.source_cache_bytes else ""
            cost = f"Cache of one sequence at context {run.context:,}{source}, 2 bytes an element. "
        text = (
            f"Test split, after {run.train_tokens:,} tokens in {run.dtype} on {run.device}. "
            f"{cost}Intervals are 95% over seeds; changes are paired against {run.baseline}."
        )
        if chance := next(filter(None, (each.means["chance"] for each in self.standings)), None):
            text += f" Chance is {100 * chance:.3g}%."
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


def _by_seed(runs: Sequence[Run], column: str) -> dict[int, float]:
    values = {run.seed: getattr(run, column) for run in runs if run.selected}
    return {seed: value for seed, value in values.items() if value is not None}


def _mean(runs: Sequence[Run], column: str) -> float | None:
    """Only if every finished seed has it: steps to 99% must not be averaged over the lucky ones."""
    values = _by_seed(runs, column)
    return fmean(values.values()) if values and len(values) == len(_by_seed(runs, "loss")) else None


def _run_notes(runs: Sequence[Run]) -> list[str]:
    unfinished = Counter(run.status for run in runs if run.status != "done")
    notes = [f"{n} of {len(runs)} {status.replace('_', ' ')}" for status, n in unfinished.items()]
    rates = {run.lr for run in runs}
    chosen = {run.lr for run in runs if run.selected and run.status == "done"}
    if len(rates) > 1 and chosen & {min(rates), max(rates)}:
        notes.append(f"best rate {min(chosen):g} is at the edge of the sweep")
    return notes


def _front(
    variants: dict[str, list[Run]], values: dict[str, dict[int, float]], metric: Metric
) -> set[str]:
    """On the seeds that all have, if any, so that missing an unlucky seed is no advantage."""
    finished = {name: own for name, own in values.items() if own}
    common = set.intersection(*map(set, finished.values())) if finished else set()
    sign = -1 if metric.higher_is_better else 1
    points = {}
    for name, own in finished.items():
        run = variants[name][0]
        cost = run.cache_bytes if run.has_cache else run.parameters
        points[name] = cost, sign * fmean(own[seed] for seed in common or own)
    return pareto_front(points)


def _comparison(
    variants: dict[str, list[Run]], cells: Sequence[Cell], metric: Metric | None
) -> Comparison:
    setting = next(iter(variants.values()))[0]
    offered = metrics_of(setting.task_kind)
    metric = metric if metric and metric in offered else offered[0]
    values = {name: _by_seed(runs, metric.column) for name, runs in variants.items()}
    front = _front(variants, values, metric)
    speeds = _headline_cells(cells, setting) if setting.task_kind in TIMED_KINDS else {}
    standings = []
    for name, runs in variants.items():
        selected, speed = [run for run in runs if run.selected] or runs[:1], speeds.get(name)
        mean = Estimate.of(list(values[name].values()))
        difference = paired_difference(values[name], values.get(setting.baseline, {}))
        if difference and name == setting.baseline:
            difference = Estimate(0.0)
        standings.append(
            Standing(
                run=selected[0],
                metric=metric,
                by_seed=values[name],
                quality=mean and mean.through(metric.shown),
                change=difference and difference.through(metric.shown_change),
                means={column: _mean(runs, column) for column in MEANS},
                on_front=name in front,
                speed=speed,
                notes=(*_run_notes(runs), *(speed_notes(speed) if speed else ())),
            )
        )
    return Comparison(standings)


def compare(
    runs: Sequence[Run], cells: Sequence[Cell], metric: Metric | None = None
) -> list[Comparison]:
    """`runs` and `cells` are those of one suite. A task that lacks `metric` gets its headline."""
    groups: dict[tuple[str, ...], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        groups[run.task, run.scale, run.comparison_id][run.variant].append(run)
    return [_comparison(variants, cells, metric) for variants in groups.values()]
