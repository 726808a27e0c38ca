"""Submits a suite to a cluster, where it runs even if this machine goes away."""

import shlex
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from orchestrator.driver.bundle import write_bundle
from orchestrator.driver.options import Options
from orchestrator.driver.storage_location import NONE, choose_storage, is_url
from orchestrator.executors.ray.jobs import JobServer, Submission
from orchestrator.resolution.validation import check_variants
from orchestrator.store.connection import locate
from orchestrator.suite.loading import SuiteFile
from workers.data.paths import expand_home
from workers.errors import InputError, located

RAY_TEMP_FOLDER = Path("/tmp/ray")


def _require_lasting(flag: str, location: str, way_out: str) -> None:
    path = expand_home(location.partition("://")[2] or location)
    if not path.is_absolute() or path.is_relative_to(RAY_TEMP_FOLDER):
        raise InputError(
            f"{flag} {path}: on the cluster this lies in a temporary folder, and would be lost; "
            f"give {way_out}"
        )


def submit_suite(
    file: SuiteFile, options: Options, python: str, note: Callable[[str], None]
) -> Submission:
    """Submit to the dashboard at `options.address`. `python` names the head's interpreter."""
    assert options.address is not None
    store = locate(options.db)
    if store.path:
        way_out = "a PostgreSQL URL, or an absolute path on the head's disk"
        _require_lasting("--db", str(store.path), way_out)
    if options.storage and options.storage.lower() != NONE and not is_url(options.storage):
        _require_lasting("--storage", options.storage, "a shared folder's absolute path, or a URL")
    choose_storage(options.storage, store)
    with located(file.path):
        check_variants(file)
    server = JobServer(options.address)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "submission.zip")
        for text in write_bundle(file, replace(options, address="auto"), bundle):
            note(text)
        entry = f"exec {shlex.quote(python)} -m qkvbench.submitted_driver"
        return server.submit(entry, bundle, {"suite": file.suite.name, "store": str(store)})
