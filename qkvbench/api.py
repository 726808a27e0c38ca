"""The commands as Python functions. Bad input raises `InputError`; results are DataFrames."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from sqlalchemy import Select, column, literal_column, select, table

from orchestrator.analysis.scaling import read_size
from orchestrator.driver.options import Options
from orchestrator.latex.floats import latex_tables
from orchestrator.latex.tables import comparison_table
from orchestrator.models.cleanup import Cleaner
from orchestrator.store.connection import open_for_reading
from orchestrator.store.query import run_query
from orchestrator.store.reader import Reader
from orchestrator.suite.loading import load_suite
from qkvbench.defaults import DEFAULT_BUDGET, DEFAULT_SHRINK_SUITE, DEFAULT_STORE, DEFAULT_SUITE
from qkvbench.output.cleanup import file_records, open_cleaner
from qkvbench.output.formats import say
from qkvbench.output.results import Choice, result_records
from qkvbench.output.trends import read_scalings, trend_records
from workers.data.paths import expand_home
from workers.errors import InputError, suggest

if TYPE_CHECKING:
    from orchestrator.driver.outcome import Outcome
    from orchestrator.executors.ray.jobs import Submission
    from orchestrator.shrink.answer import Answer
    from qkvbench.subprocess import Work
    from workers.scoring.generation import LanguageModel

Location = str | os.PathLike[str]
NO_RUNS = "there are no training runs to compare; `decode_results` has the timings"
# SQLite stores these as numbers.
FLAGS = ("selected", "device_shared", "noisy", "provisional", "higher_is_better")


def _db(db: Location | None) -> str:
    return os.fspath(db or os.environ.get("QKVBENCH_DB") or DEFAULT_STORE)


def _storage(storage: Location | None) -> str | None:
    return os.fspath(storage) if storage else os.environ.get("QKVBENCH_STORAGE") or None


def _run(work: "Work", in_process: bool) -> "Outcome":
    from qkvbench.subprocess import run_here, run_in_subprocess

    outcome = (run_here if in_process else run_in_subprocess)(work)
    if outcome.halted:
        raise RuntimeError(f"stopped early: {outcome.halted}")
    return outcome


@dataclass(frozen=True)
class Plan:
    """What `plan` returns."""

    rows: pd.DataFrame
    """The columns of `qkvbench plan --format csv`. A figure that is not known yet is missing."""
    totals: pd.DataFrame
    """For each kind of device, the hours, the elapsed time and the cost of the jobs left."""
    remarks: list[str]
    """The warnings, the sizes that `match` chose, and the assumptions behind the totals."""


def plan(
    suite: Location = DEFAULT_SUITE,
    *,
    overrides: Sequence[str] = (),
    db: Location | None = None,
    device: str | None = None,
    devices: int | None = None,
    rate: float | None = None,
) -> Plan:
    """Price a suite on `devices` of a `device`, such as "H100", at `rate` for each one's hour."""
    from qkvbench.output.plan import quote
    from qkvbench.output.prices import UNKNOWN

    found = quote(load_suite(Path(suite), overrides), _db(db), device, devices, rate)
    labels = "variant", "scale", "task"
    rows = [
        {
            key: None if value == UNKNOWN and key not in labels else value
            for key, value in row.items()
        }
        for row in found.rows
    ]
    return Plan(pd.DataFrame(rows), pd.DataFrame(found.totals), found.remarks)


def run(
    suite: Location = DEFAULT_SUITE,
    *,
    overrides: Sequence[str] = (),
    db: Location | None = None,
    storage: Location | None = None,
    address: str | None = None,
    in_process: bool = False,
    retry_failed: bool = False,
    retime: bool = False,
    wait_for_nodes: bool = False,
    rebuild_weights: bool | None = None,
) -> pd.DataFrame:
    """Run the suite's missing jobs and return its `results`, whose `status` shows any failure."""
    from orchestrator.driver.launch import run_suite

    file = load_suite(Path(suite), overrides)
    options = Options(
        _db(db),
        _storage(storage),
        address,
        in_process=in_process,
        retry_failed=retry_failed,
        retime=retime,
        wait_for_nodes=wait_for_nodes,
        rebuild_weights=rebuild_weights,
    )
    outcome = _run(partial(run_suite, file, options), in_process)
    return _view("results_history", None, Reader(options.db, outcome.plan_id))


def shrink(
    model: Location,
    text: Location,
    budget: str = DEFAULT_BUDGET,
    *,
    max_kl: float | None = None,
    engine: str | None = None,
    context: int | None = None,
    field: str | None = None,
    score: str | None = None,
    output: Location = DEFAULT_SHRINK_SUITE,
    db: Location | None = None,
    storage: Location | None = None,
    address: str | None = None,
    in_process: bool = False,
) -> "Answer":
    """Find each engine's best setting within a budget, or its smallest within `max_kl`.

    The answer is a text. Its `engines` has the figures, flags and commands, by engine.
    """
    from orchestrator.shrink.answer import Answer
    from orchestrator.shrink.command import Call, run_shrink

    limit = None if max_kl is not None and budget == DEFAULT_BUDGET else budget
    call = Call(os.fspath(model), os.fspath(text), limit, max_kl, engine, context, field, score)
    options = Options(_db(db), _storage(storage), address, in_process=in_process)
    outcome = _run(partial(run_shrink, call, Path(output), options), in_process)
    return Answer.read(Reader(options.db, outcome.plan_id), Path(output).stem)


def submit(
    suite: Location,
    address: str,
    *,
    overrides: Sequence[str] = (),
    db: Location | None = None,
    storage: Location | None = None,
    retry_failed: bool = False,
    retime: bool = False,
    wait_for_nodes: bool = False,
    rebuild_weights: bool | None = None,
    python: str = "python",
) -> "Submission":
    """Submit a suite to a cluster. The result has `id`, `status`, `logs`, `wait` and `cancel`."""
    from orchestrator.driver.submission import submit_suite

    options = Options(
        _db(db),
        _storage(storage),
        address,
        retry_failed=retry_failed,
        retime=retime,
        wait_for_nodes=wait_for_nodes,
        rebuild_weights=rebuild_weights,
    )
    return submit_suite(load_suite(Path(suite), overrides), options, python, say)


def _suites(reader: Reader, suite: str | None) -> list[str]:
    suites = reader.suites()
    if suite is not None and suite not in suites:
        raise InputError(f'the store has no suite "{suite}"; {suggest(suite, suites)}')
    return suites if suite is None else [suite]


def _view(name: str, suite: str | None, reader: Reader) -> pd.DataFrame:
    rows: Select[Any] = select(literal_column("*")).select_from(table(name))
    if suite is not None:
        rows = rows.where(column("suite").in_(_suites(reader, suite)))
    if reader.plan_id is not None:
        rows = rows.where(column("plan_id") == reader.plan_id)
    with open_for_reading(reader.db).connect() as connection:
        frame = pd.read_sql(rows, connection)
    return frame.astype({flag: "boolean" for flag in FLAGS if flag in frame})


def results(suite: str | None = None, *, db: Location | None = None) -> pd.DataFrame:
    """Return the view `results`, which has a row for each run."""
    return _view("results", suite, Reader(_db(db)))


def compare(
    suite: str | None = None,
    *,
    baseline: str | None = None,
    metric: str | None = None,
    db: Location | None = None,
) -> pd.DataFrame:
    """Return a row for each variant of each comparison, as `qkvbench results --format json` does.

    Changes are paired against `baseline`, or against the suite's own baseline if that is None.
    A task that lacks `metric`, such as "kl", keeps its headline metric.
    """
    reader, choice = Reader(_db(db)), Choice(metric=metric, baseline=baseline)
    if not (records := result_records(choice.comparisons(reader, _suites(reader, suite)))):
        raise InputError(NO_RUNS)
    return pd.DataFrame(records)


def latex(
    suite: str | None = None,
    *,
    task: str | None = None,
    scale: str | None = None,
    metric: str | None = None,
    baseline: str | None = None,
    columns: str | Sequence[str] = (),
    db: Location | None = None,
) -> str:
    """Return each comparison as a LaTeX table that fits one column of a two-column paper."""
    reader, choice = Reader(_db(db)), Choice(task, scale, metric, baseline)
    chosen = columns.split(",") if isinstance(columns, str) else columns
    found = choice.comparisons(reader, choice.suites(reader, suite)).values()
    if not (tables := [comparison_table(each, chosen) for own in found for each in own]):
        raise InputError(NO_RUNS)
    return latex_tables(tables, chosen)


def trend(
    suite: str | None = None,
    *,
    at: str | float,
    baseline: str | None = None,
    db: Location | None = None,
) -> pd.DataFrame:
    """Return each variant's estimated gap to the baseline at a size, such as "1.2B" or 1.2e9."""
    reader = Reader(_db(db))
    scalings = read_scalings(reader, _suites(reader, suite), baseline)
    return pd.DataFrame(trend_records(scalings, read_size(str(at))))


def decode_results(suite: str | None = None, *, db: Location | None = None) -> pd.DataFrame:
    """Return the view `decode_results`, which has a row for each timed cell."""
    return _view("decode_results", suite, Reader(_db(db)))


def serving_results(suite: str | None = None, *, db: Location | None = None) -> pd.DataFrame:
    """Return the view `serving_results`, which has a row for each cell at equal memory."""
    return _view("serving_results", suite, Reader(_db(db)))


def downstream_results(suite: str | None = None, *, db: Location | None = None) -> pd.DataFrame:
    """Return the view `downstream_results`, which has a row for each metric of an lm-eval task."""
    return _view("downstream_results", suite, Reader(_db(db)))


def query(sql: str, *, db: Location | None = None) -> pd.DataFrame:
    """Run one SELECT statement and return its rows."""
    columns, rows = run_query(_db(db), sql, trusted=True)
    return pd.DataFrame(rows, columns=columns)


def load(
    run_id: str,
    *,
    db: Location | None = None,
    storage: Location | None = None,
    device: str = "auto",
    tokenizer: str | None = None,
    trust_code: bool = False,
) -> "LanguageModel":
    """Return a run's model with its tokenizer. Its `generate(text)` continues a text.

    A plug-in that is not the user's own is run only with `trust_code`.
    """
    from orchestrator.models.loading import StoredModel

    return StoredModel.find(run_id, _db(db), say).load(
        _storage(storage), device, tokenizer, trust_code
    )


def save(
    run_id: str,
    folder: Location,
    *,
    db: Location | None = None,
    storage: Location | None = None,
    tokenizer: str | None = None,
) -> None:
    """Write a run's model as a folder that `transformers` loads."""
    from orchestrator.models.loading import StoredModel
    from orchestrator.models.saving import save_run

    model = StoredModel.find(run_id, _db(db), say)
    if warning := save_run(model, expand_home(os.fspath(folder)), _storage(storage), tokenizer):
        say(f"warning: {warning}")


def _free(cleaner: Cleaner, yes: bool) -> pd.DataFrame:
    cleanup = cleaner.free(cleaner.preview()) if yes else cleaner.preview()
    if not yes:
        say("Nothing was freed; pass yes=True to do it.")
    return pd.DataFrame(file_records(cleaner, cleanup), columns=["file", "bytes"])


def remove(
    suite: str, *, db: Location | None = None, storage: Location | None = None, yes: bool = False
) -> pd.DataFrame:
    """Return the files that removing a suite frees. It is removed only with `yes`."""
    return _free(open_cleaner(_db(db), _storage(storage), suite), yes)


def prune(
    *,
    db: Location | None = None,
    storage: Location | None = None,
    history: bool = False,
    yes: bool = False,
) -> pd.DataFrame:
    """Return the files that no stored result refers to. They are deleted only with `yes`.

    With `history`, the files of earlier plans count too.
    """
    return _free(open_cleaner(_db(db), _storage(storage), None, history), yes)
