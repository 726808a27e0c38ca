"""Starts a private Ray cluster on this machine (the embedded cluster), or joins the user's.

By default Ray listens on the LAN, queries a cloud metadata address and reports usage. The embedded
cluster does none of that. Ray reads some of its switches when it is imported, so it is imported
only inside these functions.
"""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from orchestrator.executors import NOT_SENT, PACKAGES
from orchestrator.executors.ray import internals
from workers.errors import InputError

LOOPBACK_ONLY = internals.SINGLE_MACHINE | {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
NO_REPORTS = internals.NO_REPORT_URL | {"RAY_USAGE_STATS_ENABLED": "0"}
# Under `uv run`, Ray would upload the current folder and start every worker through uv.
NO_UV_HOOK = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
CONNECT_SECONDS = 5
MAX_TEMP_PATH = 26  # a socket's path may have 103 characters, of which Ray adds about 70


def _set(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    _set(values)
    try:
        yield
    finally:
        _set(before)


@contextmanager
def without_info_logs() -> Iterator[None]:
    """Hide INFO lines. Some of Ray's loggers set their own level, and ignore `logging_level`."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))
    try:
        yield
    finally:
        logging.disable(before)


def _connect(runtime_env: dict[str, Any], **options: Any) -> None:
    import ray

    variables = internals.NORMAL_PRIORITY | runtime_env.get("env_vars", {})
    handler = signal.getsignal(signal.SIGTERM)
    with internals.hide_command_line(), internals.without_uv_hook(), without_info_logs():
        ray.init(
            **options,
            runtime_env=runtime_env | {"env_vars": variables},
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    signal.signal(signal.SIGTERM, handler)  # Ray's own handler would exit without a message


def missing_token(address: str) -> InputError:
    return InputError(
        f"--address {address}: the cluster wants its token; set RAY_AUTH_TOKEN to what "
        "`ray get-auth-token` prints on the head, and RAY_AUTH_MODE to token"
    )


def require_listening(address: str, host: str, port: int) -> None:
    """Fail at once if nothing listens there. Ray itself would keep trying for minutes."""
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except OSError as error:
        raise InputError(f"--address {address}: {error}; check that Ray's head is up") from None


@contextmanager
def embedded_cluster(cpus: int, gpus: int) -> Iterator[None]:
    short = len(tempfile.gettempdir()) + len("/qkv12345678") <= MAX_TEMP_PATH
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        tempfile.TemporaryDirectory("", "qkv", None if short else "/tmp", True) as folder,
        environment(LOOPBACK_ONLY | NO_REPORTS | NO_UV_HOOK | token | {"RAY_TMPDIR": folder}),
    ):
        import ray

        internals.skip_metadata_query(Path(folder))
        real_home = str(Path.home())
        try:
            with environment({"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}):
                _connect(
                    {"env_vars": {"HOME": real_home}},
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    **internals.LOOPBACK_ADDRESS,
                )
            yield
        finally:
            ray.shutdown()


def _host(address: str) -> str | None:
    if address == "auto":
        return None
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if "://" in address or not (host and port):
        raise InputError(
            f"--address {address}: give the head's HOST:PORT, such as 127.0.0.1:6379, or auto, and "
            "run on one of the cluster's machines; from elsewhere, use `qkvbench submit`"
        )
    require_listening(address, host, port)
    return host


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    """Join a running cluster. Its nodes need our dependencies, but our own code is sent to them."""
    local = _host(address) in ("127.0.0.1", "localhost", "::1")
    # A submission's files stay on the head: they hold the store's password, and unprepared data.
    inherited, detached = internals.detach_job_runtime_env()
    inherited.pop("working_dir", None)
    with environment(NO_REPORTS | NO_UV_HOOK | (LOOPBACK_ONLY if local else {}) | detached):
        import ray
        from ray.exceptions import AuthenticationError

        code = {"py_modules": list(map(str, PACKAGES)), "excludes": list(NOT_SENT)}
        try:
            _connect(code | inherited, address=address)
        except AuthenticationError:
            raise missing_token(address) from None
        except ConnectionError as error:
            raise InputError(f"--address {address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()


class RayConnection(ExitStack):
    """Joins or starts a cluster when one is first needed, and keeps it for all later suites."""

    _is_open = False

    def open(self, address: str | None) -> None:
        from workers.devices.hardware import cpu_count, gpu_count  # `status` needs no torch

        if not self._is_open:
            self.enter_context(
                joined_cluster(address) if address else embedded_cluster(cpu_count(), gpu_count())
            )
            self._is_open = True
