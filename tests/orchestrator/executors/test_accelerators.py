"""A suite's `accelerator` finds the GPUs that it names, whatever Ray calls them."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from orchestrator.executors import Assignment, nodes
from orchestrator.executors.nodes import Demand, Node
from orchestrator.executors.ray.cluster import LOOPBACK_ONLY, environment, joined_cluster
from orchestrator.pricing.devices import GPUS
from tests.servers import RayCluster, kill_tree, until
from tests.support import model_spec
from workers.errors import InputError
from workers.spec.events import Finished, Started
from workers.spec.jobs import Hardware, Placement, TimingJob
from workers.spec.resources import Resources

REPORTED = {
    "H100": "NVIDIA H100 80GB HBM3",
    "H100-PCIe": "NVIDIA H100 PCIe",
    "H200": "NVIDIA H200",
    "B200": "NVIDIA B200",
    "A100": "NVIDIA A100-SXM4-80GB",
    "A100-40G": "NVIDIA A100-SXM4-40GB",
    "L40S": "NVIDIA L40S",
    "L4": "NVIDIA L4",
    "A10G": "NVIDIA A10G",
    "RTX-4090": "NVIDIA GeForce RTX 4090",
}


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_each_name_that_plan_knows_finds_its_gpus_here_and_on_a_cluster(gpu, monkeypatch):
    with environment(LOOPBACK_ONLY):  # Ray reads this once, for later tests too.
        from ray._private.accelerators import NvidiaGPUAcceleratorManager

    monkeypatch.setattr(nodes, "gpu_count", lambda: 1)
    for own, reported in REPORTED.items():
        label = NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(reported)
        monkeypatch.setattr(nodes, "device_name", lambda _, name=reported: name)
        for node in nodes.this_machine(), Node("", "", 1, 1, (label,), lambda name=reported: name):
            assert node.label_for(label)
            for kind in gpu.name, gpu.name.lower():
                expected = gpu.name in (own, own.split("-")[0])
                assert node.holds(Demand(1, 1, kind, 1)) == expected, (kind, reported)


class Cloud(RayCluster):
    """The test is its autoscaler, which reads the same waiting requests as Ray's."""

    def add_gpu(self, label):
        resources = json.dumps({f"accelerator_type:{label}": 1})
        self._start(
            f"--address={self.address}", "--num-cpus=1", "--num-gpus=1", f"--resources={resources}"
        )

    def requested(self):
        from ray.autoscaler.v2.sdk import get_cluster_status

        demands = get_cluster_status(self.address).resource_demands.ray_task_actor_demand
        return {name for each in demands for e in each.bundles_by_count for name in e.bundle}


@pytest.mark.cluster
def test_a_timing_job_has_a_cluster_that_scaled_down_add_the_right_gpu():
    """Ray keeps the first token that a process uses, so this cluster gets a process of its own."""
    script = "from tests.orchestrator.executors.test_accelerators import scale_up; scale_up()"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], check=True)


def scale_up():
    def work(*_):
        import ray

        yield Started("cuda", "logical", {"node": ray.get_runtime_context().get_node_id()})
        yield Finished("done")

    with ThreadPoolExecutor() as pool, closing(Cloud()) as cloud, environment(cloud.token):
        cloud.add_head()
        with joined_cluster(cloud.address):
            from orchestrator.executors.ray.executor import RayExecutor
            from orchestrator.executors.ray.nodes import Cluster

            cluster, names = Cluster(autoscales=True), {}
            sizes = iter(REPORTED[each] for each in ("A100-40G", "A100", "A100-40G"))

            def describe(node, device):  # Logical GPUs have no names.
                names[node.id] = names.get(node.id) or next(sizes)
                return Hardware(device=device, name=names[node.id], threads=1, torch="")

            cluster._hardware = describe
            with pytest.raises(InputError, match="declares the resource accelerator_type:L4"):
                cluster.probe_hardware(Resources(accelerator="L4", timeout=1))

            resources = Resources(accelerator="A100-40G", timeout=300)
            probing = pool.submit(cluster.probe_hardware, resources)
            until(lambda: "accelerator_type:A100" in cloud.requested())
            cloud.add_gpu("A100")
            hardware = probing.result()
            kill_tree(cloud.processes[1].pid)
            until(lambda: len(cluster.nodes) == 1 and not cloud.requested())
            cloud.add_gpu("A100")  # of the other size
            until(lambda: len(cluster.nodes) == 2)

            job = TimingJob(
                models=(model_spec(),),
                contexts=(8,),
                batches=(1,),
                hardware=hardware,
                dtype="float32",
                turns=1,
                prefill=False,
            )
            with closing(RayExecutor(cluster, work)) as executor:
                executor.start(Assignment(job, Placement(device="cuda"), resources, 1))
                until(lambda: "accelerator_type:A100" in cloud.requested())
                cloud.add_gpu("A100")
                events = []
                until(
                    lambda: (
                        events.extend(e for _, e in executor.poll()) or Finished("done") in events
                    )
                )
    (started,) = (each for each in events if isinstance(each, Started))
    assert started.provenance["node"] == [*names][2]
