"""Copies the jobs and plans that one store lacks from another. No result is ever replaced."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, Connection, Table, func, select

from orchestrator.store import tables
from orchestrator.store.comparisons import refresh
from orchestrator.store.tables import DETAILS, LABELS, Row, in_chunks, insert_rows, jobs, plans
from orchestrator.store.text import storable
from workers.errors import InputError, suggest
from workers.spec.events import RESULTS

ROWS_AT_A_TIME = 2_000
KINDS = (tables.runs, tables.rounds)


@dataclass(frozen=True)
class Selection:
    suite: str | None = None
    slim: bool = False
    """Whether to keep only the latest plans and one seed's attention maps."""

    def check(self, source: Connection) -> None:
        suites = list(source.scalars(select(plans.c.suite).distinct()))
        if self.suite is not None and self.suite not in suites:
            way_out = suggest(self.suite, suites)
            raise InputError(f'--suite: the store has no "{self.suite}"; {way_out}')


@dataclass(frozen=True)
class Added:
    results: int
    jobs: int
    """The number of all new jobs, including unfinished and failed ones."""
    plans: int


def _in_utc(value: object) -> object:
    """Convert a time to UTC. SQLite stores no time zone, and PostgreSQL answers in the server's."""
    if not isinstance(value, datetime):
        return value
    return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


def _batches(source: Connection, table: Table, *where: ColumnElement[bool]) -> Iterator[list[Row]]:
    query = select(table).where(*where).order_by(*table.primary_key)
    found = source.execute(query.execution_options(yield_per=ROWS_AT_A_TIME))
    for rows in found.mappings().partitions():
        yield [{key: _in_utc(value) for key, value in row.items()} for row in rows]


def _rows(source: Connection, table: Table, *where: ColumnElement[bool]) -> list[Row]:
    return [row for batch in _batches(source, table, *where) for row in batch]


def _portable(job: Row) -> Row:
    """Return the job without its lease, which would mean nothing in another store."""
    job |= {"driver": None, "lease_until": None, "error": storable(job["error"])}
    if job["status"] == "running":
        job |= {"status": "pending", "progress": None}
    return job


def _merge_jobs(
    source: Connection, target: Connection, ids: Collection[str], slim: bool
) -> list[Row]:
    """Copy these jobs, and return those that were new to the target or gave it a result."""
    known = set(target.scalars(select(jobs.c.id).where(jobs.c.id.in_(ids))))
    theirs = [_portable(job) for job in _rows(source, jobs, jobs.c.id.in_(ids))]
    taken = [job for job in theirs if job["id"] not in known]
    insert_rows(target, jobs, taken)
    for job in theirs:
        if job["id"] in known and job["status"] in RESULTS:
            unfinished = jobs.update().where(jobs.c.id == job["id"], jobs.c.status.not_in(RESULTS))
            # Raising the attempt number stops a driver that is running the job from writing.
            if target.execute(unfinished.values(job | {"attempt": jobs.c.attempt + 1})).rowcount:
                taken.append(job)
    changed = [job["id"] for job in taken]
    for table in KINDS:
        rows = _rows(source, table, table.c.id.in_(changed))
        insert_rows(target, table, (row for row in rows if row["id"] not in known))
        for row in rows:
            if row["id"] in known:
                target.execute(table.update().filter_by(id=row["id"]).values(row))
    for key in DETAILS:
        target.execute(key.table.delete().where(key.in_(known.intersection(changed))))
        wanted: list[ColumnElement[bool]] = [key.in_(changed)]
        if slim and key.table is tables.attention_maps:
            first = select(func.min(tables.runs.c.seed)).correlate(None).scalar_subquery()
            wanted.append(key.in_(select(tables.runs.c.id).filter_by(seed=first)))
        for batch in _batches(source, key.table, *wanted):
            insert_rows(target, key.table, batch)
    return taken


def _copy_plan(source: Connection, target: Connection, plan: Row, as_history: bool) -> None:
    """Copy one plan. The views show a suite's highest id, so an older plan gets the lowest id."""
    values = {key: value for key, value in plan.items() if key != "id"}
    if as_history:
        values["id"] = min(0, target.scalar(select(func.min(plans.c.id))) or 0) - 1
    new_id = target.scalar(plans.insert().values(values).returning(plans.c.id))
    for key in LABELS:
        for batch in _batches(source, key.table, key.table.c.plan_id == plan["id"]):
            insert_rows(target, key.table, (row | {"plan_id": new_id} for row in batch))


def _merge_plans(source: Connection, target: Connection, theirs: list[Row]) -> int:
    """Copy one suite's plans and count them. The views then show the newest of either store."""
    ours = _rows(target, plans, plans.c.suite == theirs[0]["suite"])
    digests, added = {plan["digest"] for plan in ours}, 0
    newer = not ours or theirs[-1]["created_at"] > ours[-1]["created_at"]
    shown = (
        theirs[-1] if newer and not (ours and ours[-1]["digest"] == theirs[-1]["digest"]) else None
    )
    for plan in theirs if not ours else reversed(theirs):
        if plan is shown or not ours or plan["digest"] not in digests:
            _copy_plan(source, target, plan, as_history=bool(ours) and plan is not shown)
            digests.add(plan["digest"])
            added += 1
    return added


def merge(source: Connection, target: Connection, selection: Selection) -> Added:
    suites: dict[str, list[Row]] = {}
    for plan in _rows(source, plans):
        if selection.suite in (None, plan["suite"]):
            earlier = [] if selection.slim else suites.get(plan["suite"], [])
            suites[plan["suite"]] = [*earlier, plan]
    ids = {
        job_id
        for each in suites.values()
        for plan in each
        for key in LABELS
        for job_id in source.scalars(select(key).filter_by(plan_id=plan["id"]))
    }
    statuses = [
        job["status"]
        for some in in_chunks(ids)
        for job in _merge_jobs(source, target, some, selection.slim)
    ]
    in_order = sorted(suites.values(), key=lambda each: each[-1]["id"])
    added = sum(_merge_plans(source, target, each) for each in in_order)
    if statuses or added:
        refresh(target)
    return Added(sum(status in RESULTS for status in statuses), len(statuses), added)
