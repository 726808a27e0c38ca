"""Measures the orchestrator's costs: planning, idle workers, and the driver's work for each job.

Each measurement has a process of its own and a new SQLite store.
"""

import argparse
import resource
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import torch

from benchmarks.setups import TINY, interleaved, model, show, train_job, trainer
from orchestrator.driver.launch import local_plan, run_suite
from orchestrator.driver.loop import Driver
from orchestrator.driver.options import Options
from orchestrator.driver.saving import save_plan
from orchestrator.executors.ray.cluster import embedded_cluster
from orchestrator.plan.jobs import Plan
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.store.query import run_query
from orchestrator.store.schema import exclusive_transaction
from orchestrator.store.writer import Writer, open_for_writing
from orchestrator.suite.loading import SuiteFile
from orchestrator.suite.settings import Suite
from workers.devices.hardware import cpu_count
from workers.spec.events import Event, Finished, Started

BATCH = 16
VARIANTS = ["mha", "gqa-2", "mqa", "q-k=v", "q=k-v", "q=k=v", "q-gqa-2", "q-mqa", "swa", "mla"]
Row = dict[str, object]


class Silent:
    def note(self, text: str) -> None: ...

    def phase(self, name: str, work: Mapping[str, float]) -> None: ...

    def added(self, work: Mapping[str, float]) -> None: ...

    def progress(self, job_id: str, fraction: float) -> None: ...

    def finished(self, job_id: str, label: str, outcome: Finished) -> None: ...


def suite(folder: str, variants: list[str], seeds: int, steps: int = 1) -> SuiteFile:
    keys = {
        "name": "orchestration",
        "variants": variants,
        "seeds": list(range(seeds)),
        "scales": {"tiny": TINY.model_dump(exclude_unset=True)},
        "tasks": {"code": {"corpus": "builtin:python", "holdout": {"max_bytes": 131_072}}},
        "train": {"steps": steps, "batch": BATCH},
        "resources": {"device": "cpu", "cpus": 1},
    }
    return SuiteFile(Path(folder, "suite.yaml"), Suite.parse(keys))


def planned(folder: str, jobs: int, store: Writer) -> Plan:
    file = suite(folder, VARIANTS, jobs // len(VARIANTS))
    plan = local_plan(file, resolve_entries(file))
    with exclusive_transaction(store.store) as connection:
        save_plan(connection, plan)
    return plan


def planning(folder: str, jobs: int) -> Row:
    with open_for_writing(f"{folder}/r.db") as store:
        start = perf_counter()
        count = len(planned(folder, jobs, store).job_ids)
        return {"jobs": count, "seconds to plan and store": f"{perf_counter() - start:.2f}"}


def idleness(folder: str, jobs: int) -> Row:
    """Run real jobs of about 20 s. The whole run includes planning and starting Ray."""
    torch.set_num_threads(1)
    trial = trainer(train_job(model("mha", TINY), BATCH))
    step = interleaved({"step": lambda: trial.step(0)}, 30)["step"]
    file, db = suite(folder, ["mha"], jobs, round(20 / step)), f"{folder}/r.db"
    start = perf_counter()
    run_suite(file, Options(db), Silent())
    available = (perf_counter() - start) * cpu_count()
    spans = """SELECT SUM(julianday(finished_at) - julianday(started_at)) * 86400,
        (julianday(MAX(finished_at)) - julianday(MIN(started_at))) * 86400 FROM jobs"""
    busy, span = (float(str(value)) for value in run_query(db, spans)[1][0])
    return {
        "jobs": jobs,
        "seconds a job": f"{busy / jobs:.1f}",
        "workers in a job, of the whole run": f"{busy / available:.1%}",
        "from the first job on": f"{busy / (span * cpu_count()):.1%}",
    }


def overhead(folder: str, jobs: int) -> Row:
    def nothing(*_: object) -> Iterator[Event]:
        yield Started("cpu", "none", {})
        yield Finished("done")

    with embedded_cluster(cpu_count(), 0), open_for_writing(f"{folder}/r.db") as store:
        from orchestrator.executors.ray.executor import RayExecutor
        from orchestrator.executors.ray.nodes import Cluster

        plan = planned(folder, jobs, store)
        with closing(RayExecutor(Cluster(), nothing)) as executor:
            driver, start = Driver(plan, executor, store, Silent()), process_time()
            driver.run(plan.job_ids)
            seconds = process_time() - start
    return {
        "jobs": driver.ran,
        "driver's CPU ms a job": f"{1000 * seconds / jobs:.1f}",
        "driver's peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def main() -> None:
    parts = {planning: [10_000], idleness: [10 * cpu_count()], overhead: [200, 2000]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    only = parser.parse_args().only
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for part, sizes in parts.items():
            rows = []
            for jobs in sizes if only in (None, part.__name__) else ():
                with TemporaryDirectory() as folder:
                    rows.append(pool.submit(part, folder, jobs).result())
            if rows:
                show(part.__name__.capitalize(), rows)


if __name__ == "__main__":
    main()
