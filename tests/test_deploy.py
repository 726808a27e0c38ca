"""The image and the manifest, as far as they can be checked without Docker and Kubernetes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.version import Version

from orchestrator.executors.ray.cluster import LOOPBACK_ONLY, environment
from workers.data.arrays import cache_root

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()
CLUSTER = yaml.safe_load((ROOT / "deploy" / "kuberay.yaml").read_text())
GROUPS = [CLUSTER["spec"]["headGroupSpec"], *CLUSTER["spec"]["workerGroupSpecs"]]
MANUAL = (ROOT / "docs" / "cluster.md").read_text()


def copy_as_the_image_does(source):
    source.mkdir()
    for *names, target in map(str.split, re.findall(r"^COPY (.+)", DOCKERFILE, re.MULTILINE)):
        for path in (ROOT / name for name in names):
            if path.is_dir():
                ignore = shutil.ignore_patterns("__pycache__")
                shutil.copytree(path, source / target, symlinks=True, ignore=ignore)
            else:
                shutil.copy(path, source / target, follow_symlinks=False)
    return source


def test_the_files_that_the_image_copies_are_enough_to_load_every_ready_suite(tmp_path):
    source = copy_as_the_image_does(tmp_path / "source")
    program = (
        "import dashboard, orchestrator, qkvbench, workers\n"
        "from orchestrator.suite.loading import load_suite, ready_suites\n"
        "print(*(each.__file__ for each in (dashboard, orchestrator, qkvbench, workers)))\n"
        "print(*(load_suite(path).path.name for path in ready_suites().values()))"
    )
    environment = os.environ | {"PYTHONPATH": str(source)}
    shown = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    packages, suites = map(str.split, shown.decode().splitlines())
    assert all(Path(each).is_relative_to(source) for each in packages)
    assert suites == sorted(path.name for path in ROOT.glob("suites/*.yaml"))
    needed = PROJECT["readme"], *re.findall(r"--constraint (\S+)", DOCKERFILE)
    assert [name for name in needed if not (source / name).is_file()] == []


def test_the_image_has_every_library_that_a_user_s_extra_would_install():
    def libraries(extras):
        for each in (Requirement(r) for x in extras for r in PROJECT["optional-dependencies"][x]):
            yield from libraries(each.extras) if each.name == PROJECT["name"] else [each.name]

    (extras,) = re.findall(r'"\.\[(.+)\]"', DOCKERFILE)
    for_users = PROJECT["optional-dependencies"].keys() - {"dev"}
    assert set(libraries(extras.split(","))) == set(libraries(for_users))


def declared(group):
    """Return the resources that Ray's autoscaler expects of a group's pods."""
    with environment(LOOPBACK_ONLY):  # Ray reads this once, for later tests too.
        from ray.autoscaler._private.kuberay import autoscaling_config

    is_head = "groupName" not in group
    return autoscaling_config._node_type_from_group_spec(group, is_head)["resources"]


def test_the_autoscaler_has_a_group_for_the_accelerator_that_the_manual_asks_for():
    (kind,) = set(re.findall(r"accelerator: (\w+)\}", MANUAL))
    (group,) = (each for each in GROUPS if f"accelerator_type:{kind}" in declared(each))
    assert declared(group)["GPU"] == 1
    affinity = group["template"]["spec"]["affinity"]["nodeAffinity"]
    terms = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert all(kind in term["matchExpressions"][0]["values"][0].upper() for term in terms)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.get("groupName", "head"))
def test_ray_starts_with_a_pod_s_flags_and_its_data_goes_to_a_volume(group, monkeypatch):
    from ray.scripts.scripts import start

    line = " ".join(f"--{name}={value}" for name, value in group["rayStartParams"].items())
    given = start.make_context("start", shlex.split(line)).params  # It starts nothing.
    cpus, pod = given["num_cpus"], group["template"]["spec"]
    assert json.loads(given["resources"]).items() <= declared(group).items()
    (container,) = pod["containers"]
    # A job that was placed on the head would have no GPU, and would starve the driver.
    assert (cpus == 0) == ("nvidia.com/gpu" not in container["resources"]["limits"])
    monkeypatch.delenv("QKVBENCH_DATA")
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    (mount,) = (m for m in container["volumeMounts"] if cache_root().is_relative_to(m["mountPath"]))
    assert mount["name"] in [volume["name"] for volume in pod["volumes"]]


def test_the_manual_s_commands_make_and_reach_what_the_manifest_names():
    def named(pattern):
        return set(re.findall(pattern, MANUAL))

    name, spec = CLUSTER["metadata"]["name"], CLUSTER["spec"]
    containers = [each for group in GROUPS for each in group["template"]["spec"]["containers"]]
    assert named(r"docker build .*--tag (\S+)") == {c["image"].split(":")[0] for c in containers}
    secrets = {each["secretRef"]["name"] for c in containers for each in c["envFrom"]}
    assert named(r"create secret generic (\S+)") == secrets
    # KubeRay names the head's service and the token's secret after the cluster.
    assert named(r"service/(\S+)-head-svc") == named(r"get secret (\S+)") == {name}
    assert named(r"RAY_AUTH_MODE=(\w+)") == {spec["authOptions"]["mode"]}
    assert Version(spec["rayVersion"]).release[:2] == Version(version("ray")).release[:2]


@pytest.mark.slow
def test_the_files_that_the_image_copies_make_the_whole_wheel(tmp_path):
    source = copy_as_the_image_does(tmp_path / "source")
    contents = []
    for folder in (source, ROOT):
        command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, folder]
        subprocess.run(command, check=True)
        (wheel,) = tmp_path.glob("*.whl")
        contents.append(sorted(zipfile.ZipFile(wheel).namelist()))
    assert contents[0] == contents[1]


@pytest.mark.slow
def test_the_gpu_check_can_be_rehearsed_on_a_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse"]
    shown = subprocess.check_output(command, cwd=ROOT, text=True)
    assert re.findall(r"\| (\w+) \| passed", shown) == ["decoding", "caches", "training"]
    assert shown.count("of the roofline,") == 2 + 9
