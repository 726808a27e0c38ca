"""Makes sure that runs which need the same weights train or convert them only once.

Of such runs, one goes first. It loads the weights if they are stored, and trains them otherwise.
The others wait until it has ended, and are then told where the weights are.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from orchestrator.executors import Assignment
from orchestrator.store.connection import Store
from orchestrator.store.trainings import WeightsKey, is_reusable, stored_trainings
from workers.spec.events import StoredTraining
from workers.spec.jobs import TimingJob, TrainJob
from workers.storage import Storage, StorageError, file_at, recorded_storage

SCORING_SHARE = 0.05  # roughly what scoring costs beside training, for the time that is left


def _training(assignment: Assignment) -> TrainJob | None:
    return None if isinstance(assignment.job, TimingJob) else assignment.job.training


def _weights_id(assignment: Assignment) -> str:
    """Return the id of the weights that the job would make and store, if there are any."""
    job = assignment.job
    return (
        job.weights_id
        if not isinstance(job, TimingJob) and (job.training or job.conversion)
        else ""
    )


def _key(assignment: Assignment) -> WeightsKey:
    return _weights_id(assignment), assignment.placement.device


def _is_gone(training: StoredTraining, storage: Storage | None) -> bool:
    if not (location := training.result.weights):
        return False
    for place in filter(None, (storage, recorded_storage(location))):
        with suppress(StorageError):
            if place.holds(*file_at(location)):
                return False
    return True


def has_to_train(assignment: Assignment) -> bool:
    return bool(_training(assignment)) and not is_reusable(assignment.inputs.stored)


class WeightSharing:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._first: dict[WeightsKey, str] = {}
        """The id of the run that goes first, until it has ended."""
        self._waiting: dict[WeightsKey, list[Assignment]] = defaultdict(list)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(
        self, jobs: Sequence[Assignment], afresh: bool = False
    ) -> tuple[list[Assignment], dict[str, float]]:
        """Return the jobs that may start now, and the expected work of all of them by their ids.

        With `afresh`, they do not use the weights that are stored.
        """
        ready, work = list[Assignment](), {}
        for each in jobs if afresh else self._with_stored(jobs):
            first = self._first.setdefault(_key(each), each.job.id) if _weights_id(each) else None
            follows = first not in (None, each.job.id)
            only_scores = is_reusable(each.inputs.stored) or (follows and each.storage)
            work[each.job.id] = each.cost * (
                SCORING_SHARE if only_scores and _training(each) else 1
            )
            (self._waiting[_key(each)] if follows else ready).append(each)
        return ready, work

    def ended(self, assignment: Assignment) -> None:
        if self._first.get(_key(assignment)) == assignment.job.id:
            del self._first[_key(assignment)]

    def released(self) -> list[Assignment]:
        """Return the waiting runs whose first run has ended."""
        keys = [key for key in self._waiting if key not in self._first]
        jobs = self._with_stored([each for key in keys for each in self._waiting[key]])
        for key in keys:  # only now, since the store may be down
            del self._waiting[key]
        return jobs

    def _with_stored(self, jobs: Sequence[Assignment]) -> list[Assignment]:
        wanted = {_key(each): _training(each) for each in jobs if _weights_id(each)}
        if not wanted:
            return list(jobs)
        with self._store.engine("ro").connect() as connection:
            stored = stored_trainings(connection, wanted)
        found = []
        for each in jobs:
            training = stored.get(_key(each))
            if training and each.placement.ranks > 1 and _is_gone(training, each.storage):
                training = None  # so that it trains on all of its ranks
            each = replace(each, inputs=replace(each.inputs, stored=training))
            if is_reusable(each.inputs.stored):  # scoring takes one rank
                placement = each.placement.replace(ranks=1, shard=False)
                each = replace(each, placement=placement, resources=each.resources.on_one_device())
            found.append(each)
        return found
