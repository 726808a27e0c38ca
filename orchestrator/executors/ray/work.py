"""The functions that Ray's workers run: a job in one process, or its ranks under Ray Train."""

import os
import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import Thread
from typing import Any

from ray import get_runtime_context
from ray.exceptions import OutOfMemoryError, RayError
from ray.util.queue import Empty, Queue

from orchestrator.executors import POLL_SECONDS, Assignment, Lost
from orchestrator.executors.ray.data import Delivery
from workers.errors import headline
from workers.spec.events import Event, Finished, Notice, Started
from workers.spec.jobs import TimingJob

Work = Callable[..., Iterator[Event]]  # with the arguments of `run_job`
SHUTDOWN_SECONDS = 10


@dataclass(frozen=True)
class Placed:
    """Tells the executor that a job, or one of its ranks, depends on this node."""

    node_id: str


News = Event | Lost | Placed


def _with_priority(events: Iterator[Event], is_timing: bool) -> Iterator[Event]:
    """Record the worker's nice value. It is above 0 if Ray itself was started that way."""
    nice = os.getpriority(os.PRIO_PROCESS, 0)
    for event in events:
        if isinstance(event, Started):
            event = replace(event, provenance=event.provenance | {"nice": nice})
            if is_timing and nice > 0:
                yield Notice(
                    f"warning: it runs at nice {nice}, so other processes on {platform.node()} "
                    "can slow it; start Ray there at normal priority"
                )
        yield event


def on_one_worker(
    work: Work, assignment: Assignment, deliveries: Sequence[Delivery]
) -> Iterator[News]:
    yield Placed(get_runtime_context().get_node_id())
    try:
        if sum(each.receive() for each in deliveries):
            yield Notice(f"its data was copied to {platform.node()}")
    except RayError as error:
        yield Lost(f"its data did not arrive: {type(error).__name__}")
    except OSError as error:
        way_out = "make room there, or set QKVBENCH_DATA for that node"
        yield Finished("cancelled", error=f"{platform.node()} cannot keep data: {error}; {way_out}")
    else:
        events = work(assignment.job, assignment.placement, assignment.inputs, assignment.storage)
        yield from _with_priority(events, isinstance(assignment.job, TimingJob))


def _rank(config: dict[str, Any]) -> None:
    """Run one rank. Rank 0 reports all of the job's events, and the others their node and end."""
    import ray.train

    from orchestrator.executors.ray.process_group import join_process_group

    assignment = config["arguments"][1]
    join_process_group(assignment.placement.device, 2 * assignment.resources.timeout)
    leads = ray.train.get_context().get_world_rank() == 0
    for news in on_one_worker(*config["arguments"]):
        if leads or isinstance(news, Finished | Lost | Placed):
            config["queue"].put(news)


def _ended_ranks(error: BaseException | None) -> Lost:
    failures = getattr(error, "worker_failures", {}).values()
    causes = [getattr(each, "health_check_failure", each) for each in failures]
    return Lost(
        f"one of its ranks ended: {headline(str(error)) if error else 'without a result'}",
        out_of_memory=any(isinstance(each, OutOfMemoryError) for each in causes),
    )


def on_ranks(
    work: Work,
    assignment: Assignment,
    deliveries: Sequence[Delivery],
    options: dict[str, Any],
) -> Iterator[News]:
    """Run a job on several ranks, which Ray Train places.

    Retries and checkpoints remain ours. Ray Train's actors end with this process.
    """
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from orchestrator.executors.ray.process_group import WithoutProcessGroup

    demand, queue = assignment.demand, Queue(actor_options={"num_cpus": 0})
    trainer = TorchTrainer(
        _rank,
        train_loop_config={"arguments": (work, assignment, deliveries), "queue": queue},
        torch_config=WithoutProcessGroup(),
        scaling_config=ScalingConfig(
            num_workers=demand.ranks,
            use_gpu=bool(demand.gpus),
            resources_per_worker={"CPU": demand.cpus, "GPU": demand.gpus},
            accelerator_type=options["accelerator_type"],
            label_selector=options["label_selector"],  # type: ignore[call-arg]  # as Ray Train 1
        ),
        run_config=RunConfig(
            storage_path=f"{tempfile.gettempdir()}/qkvbench-ranks-{os.getuid()}",
            failure_config=FailureConfig(max_failures=0),
        ),
    )
    fitted: Future[object] = Future()

    def fit() -> None:
        try:
            fitted.set_result(trainer.fit())
        except Exception as error:
            fitted.set_exception(error)

    Thread(target=fit, daemon=True).start()
    while True:
        ended = fitted.done()
        try:
            news = queue.get(timeout=POLL_SECONDS)
        except Empty:
            if not ended:
                continue
            news = _ended_ranks(fitted.exception())
        if isinstance(news, Finished) and news.status == "done":
            with suppress(Exception):  # so that the next job finds the ranks' devices free
                fitted.result(SHUTDOWN_SECONDS)
        yield news
        if isinstance(news, Finished | Lost):
            return
