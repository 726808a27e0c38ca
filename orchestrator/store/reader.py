"""Typed rows from the views."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from sqlalchemy import Executable, column, inspect, select, table

from orchestrator.store.connection import open_for_reading
from orchestrator.store.search import Search
from orchestrator.store.tables import (
    in_chunks,
    jobs,
    planned_timings,
    plans,
    run_scores,
    timed_cells,
)
from workers.spec.data import RecallData
from workers.spec.events import Score, Status
from workers.spec.shape import Shape
from workers.spec.turns import turn_seconds

Unit = Literal["seed", "window", "question", "prompt"]
UNITS: dict[str, Unit] = {"language": "window", "retrieval": "prompt"}
DECODER_KINDS = ("language", "recall", "downstream", "pass-key", "retrieval")


@dataclass(frozen=True)
class Run:
    """A run: its columns of `results`, and then what its suite and its spec add."""

    suite: str
    run_id: str
    variant: str
    task: str
    scale: str
    seed: int
    lr: float
    status: Status
    error: str | None
    comparison_id: str
    selected: bool
    baseline: str
    device: str
    dtype: str
    context: int
    vocab: int
    train_tokens: int
    parameters: int
    cache_bytes: int
    cache_bytes_per_token: int
    cache_read_bytes: int
    state_bytes: int
    loss: float | None
    bits_per_byte: float | None
    accuracy: float | None
    task_kind: str
    macs: int
    source_cache_bytes: int
    validation_loss: float | None
    sequence_accuracy: float | None
    steps_to_99: int | None
    bleu: float | None
    chance: float | None
    device_name: str | None
    recipe: str
    provisional: bool
    plan_id: int
    model: str | None
    train_context: int | None
    weights_id: str | None
    cache_format: str | None
    kl: float | None
    top_agreement: float | None
    scored_tokens: int | None
    kl_floor: float | None
    top_agreement_ceiling: float | None
    kl_second_half: float | None
    kl_p99: float | None
    kl_key_tokens: float | None
    key_tokens: int | None
    retrieval: float | None
    retrieval_keys: float | None
    retrieval_chains: float | None
    retrieval_questions: int | None
    backend: str
    transformers_version: str | None
    shared_cache_bytes: int
    kept_cache_bytes: int
    matched: str | None
    search: Search = field(default=Search())
    recall: RecallData | None = None
    scores: tuple[Score, ...] = ()
    """The metrics of a downstream task, or those of a released model by window."""

    @property
    def unit(self) -> Unit:
        """What its intervals are taken over. A released model has no seeds."""
        if not self.model:
            return "seed"
        return UNITS.get(self.task_kind, "question")

    def value(self, column: str) -> float | None:
        """Return a column of `results`, or a metric of a downstream task."""
        found = (each.value for each in self.scores if each.metric == column)
        return next(found, getattr(self, column, None))

    @property
    def has_cache(self) -> bool:
        return self.task_kind in (*DECODER_KINDS, "translation")


@dataclass(frozen=True)
class DecodeResult:
    """The columns of `decode_results` that tables show, and then its turns and its baseline's."""

    suite: str
    variant: str
    scale: str
    vocab: int
    device: str
    device_name: str | None
    dtype: str
    threads: int
    context: int
    batch: int
    status: Status
    kernel: str | None
    tokens_per_second: float | None
    spread: float | None
    noisy: bool | None
    prefill_tokens_per_second: float | None
    cache_bytes: int | None
    peak_bytes: int | None
    roofline_fraction: float | None
    bound: str | None
    baseline: str = ""
    turns: tuple[float, ...] = ()
    """The seconds for one token in each turn."""
    baseline_turns: tuple[float, ...] = ()
    baseline_tokens_per_second: float | None = None

    @property
    def hardware(self) -> str:
        return hardware_name(self.device, self.device_name, self.threads)

    @property
    def size(self) -> tuple[int, int]:
        """What it has in common with the cells that it took turns with."""
        return self.context, self.batch


@dataclass(frozen=True, kw_only=True)
class ServingResult(DecodeResult):
    """A row of `serving_results`: a cell whose batch is as large as fits in `memory`."""

    memory: int
    weight_bytes: int | None
    step_seconds_p50: float | None
    step_seconds_p95: float | None

    @property
    def size(self) -> tuple[int, int]:
        return self.context, self.memory

    @property
    def has_room(self) -> bool:
        """Whether more sequences would fit, so that `max_batch` set its batch."""
        if self.weight_bytes is None or self.cache_bytes is None:
            return False
        return (self.memory - self.weight_bytes - self.cache_bytes) * self.batch >= self.cache_bytes


AnyCell = TypeVar("AnyCell", bound=DecodeResult)


def paired_with(cells: Sequence[AnyCell], baseline: str) -> list[AnyCell]:
    """Give each cell the turns and the speed of the `baseline` cell that was timed beside it."""
    theirs = {(c.scale, c.vocab, c.size): c for c in cells if c.variant == baseline}
    paired = []
    for cell in cells:
        other = theirs.get((cell.scale, cell.vocab, cell.size))
        turns, speed = (other.turns, other.tokens_per_second) if other else ((), None)
        paired.append(
            replace(cell, baseline=baseline, baseline_turns=turns, baseline_tokens_per_second=speed)
        )
    return paired


def hardware_name(device: str, name: str | None, threads: int) -> str:
    cores = f", {threads} {'thread' if threads == 1 else 'threads'}"
    return f"{name or device}{cores if device == 'cpu' else ''}"


def round_names(keys: Iterable[tuple[str, int]]) -> dict[tuple[str, int], str]:
    """Name each timing round by its scale, and also by its vocabulary if the scale has several."""
    distinct = dict.fromkeys(keys)
    scales = Counter(scale for scale, _ in distinct)
    return {
        (scale, vocab): f"{scale}, vocabulary {vocab:,}" if scales[scale] > 1 else scale
        for scale, vocab in distinct
    }


class Reader:
    """Read access to a store. It holds no connection between calls, so it never blocks a writer.

    With `plan_id`, it reads that plan wherever it would read the suite's latest.
    """

    def __init__(self, db: str, plan_id: int | None = None) -> None:
        self.db, self.plan_id = db, plan_id
        self._engine = open_for_reading(db)

    def rows(self, query: Executable) -> Sequence[Any]:
        with self._engine.connect() as connection:
            return connection.execute(query).all()

    def columns(self, view: str) -> list[str]:
        return [each["name"] for each in inspect(self._engine).get_columns(view)]

    def suites(self) -> list[str]:
        """Return the suites' names, the most recently planned first."""
        planned = self.rows(select(plans.c.suite).order_by(plans.c.id.desc()))
        return list(dict.fromkeys(row.suite for row in planned))

    def statuses(self) -> dict[str, Status]:
        return {row.id: row.status for row in self.rows(select(jobs.c.id, jobs.c.status))}

    def errors(self) -> dict[str, str]:
        failed = select(jobs.c.id, jobs.c.error).where(jobs.c.error.is_not(None))
        return {row.id: row.error for row in self.rows(failed)}

    def runs(self, suite: str, plan_id: int | None = None, **labels: object) -> list[Run]:
        """Return the runs of the suite's latest plan, or of `plan_id`, that match `labels`."""
        rows = self._view("results", Run, plan_id, {"suite": suite, **labels}, "position")
        if not rows:
            return []
        ((settings,),) = self.rows(select(plans.c.settings).filter_by(id=rows[0].plan_id))
        keys = [(row.task, row.scale) for row in rows]
        added: dict[tuple[str, str], Sequence[Any]] = {
            key: (Search.of(settings, *key), self._recall_data(row))
            for key, row in dict(zip(keys, rows, strict=True)).items()
        }
        scores = self._scores(
            {row.run_id for row in rows if row.model or row.task_kind == "downstream"}
        )
        extras = [
            [*added[key], tuple(scores[row.run_id])] for key, row in zip(keys, rows, strict=True)
        ]
        return [Run(*row, *extra) for row, extra in zip(rows, extras, strict=True)]

    def shapes(self, run_ids: set[str]) -> dict[str, Shape]:
        queries = (
            select(jobs.c.id, jobs.c.spec).where(jobs.c.id.in_(c)) for c in in_chunks(run_ids)
        )
        rows = (row for query in queries for row in self.rows(query))
        return {run_id: Shape.parse(spec["model"]["shape"]) for run_id, spec in rows}

    def _scores(self, run_ids: set[str]) -> dict[str, list[Score]]:
        found, columns = defaultdict(list), run_scores.c["run_id", *(f.name for f in fields(Score))]
        for ids in in_chunks(run_ids):
            query = select(*columns).where(run_scores.c.run_id.in_(ids)).order_by("position")
            for run_id, *values in self.rows(query):
                found[run_id].append(Score(*values))
        return found

    def _recall_data(self, row: Any) -> RecallData | None:
        if row.task_kind != "recall":
            return None
        ((spec,),) = self.rows(select(jobs.c.spec).filter_by(id=row.run_id))
        return RecallData.parse(spec["data"])

    def cells(self, suite: str, plan_id: int | None = None, **labels: object) -> list[DecodeResult]:
        """Return the timed cells, which are chosen as `runs` chooses runs."""
        return self._timed("decode_results", DecodeResult, suite, plan_id, labels)

    def serving(
        self, suite: str, plan_id: int | None = None, **labels: object
    ) -> list[ServingResult]:
        """Return the cells that were timed at equal memory."""
        return self._timed("serving_results", ServingResult, suite, plan_id, labels)

    def _timed(
        self,
        view: str,
        record: type[AnyCell],
        suite: str,
        plan_id: int | None,
        labels: Mapping[str, object],
    ) -> list[AnyCell]:
        where, keys = {"suite": suite, **labels}, ("plan_id", "position")
        if not (rows := self._view(view, record, plan_id, where, "position", also=keys)):
            return []
        ((baseline,),) = self.rows(select(plans.c.baseline).filter_by(id=rows[0].plan_id))
        steps, cells = self._steps(rows[0].plan_id, {row.scale for row in rows}), []
        for row in rows:
            columns = {name: value for name, value in row._asdict().items() if name not in keys}
            turns = turn_seconds(steps.get((row.position, row.context, row.batch), ()), row.batch)
            cells.append(record(**columns, turns=turns))
        return paired_with(sorted(cells, key=lambda cell: cell.size), baseline)

    def _steps(self, plan_id: int, scales: set[str]) -> dict[tuple[int, ...], list[list[float]]]:
        """Return the seconds of each turn's steps, by the cell's position, context and batch."""
        planned, cell = planned_timings.c, timed_cells.c
        query = select(planned.position, cell.context, cell.batch, cell.samples).where(
            planned.plan_id == plan_id,
            planned.scale.in_(scales),
            (cell.round_id == planned.round_id) & (cell.model_id == planned.model_id),
        )
        return {tuple(key): samples["step"] for *key, samples in self.rows(query) if samples}

    def _view(
        self,
        name: str,
        record: type[Run | DecodeResult],
        plan_id: int | None,
        where: Mapping[str, object],
        order: str,
        also: Sequence[str] = (),
    ) -> Sequence[Any]:
        if (plan_id := self.plan_id if plan_id is None else plan_id) is not None:
            name, where = f"{name}_history", {**where, "plan_id": plan_id}
        names = (each.name for each in fields(record) if each.default is MISSING)
        view = table(name, *map(column, (*names, *also)))
        conditions = (column(key) == value for key, value in where.items())
        return self.rows(select(view).where(*conditions).order_by(column(order)))
