"""Starting a private Ray, or joining the user's.

Left alone, Ray listens on the LAN, asks a cloud metadata address where it is, and reports usage.
The embedded cluster does none of that. Ray reads one of the switches when it is imported, so it
is imported only inside these functions.
"""

import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import orchestrator
from workers.errors import InputError

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled://"}
CONNECT_SECONDS = 5
MAX_TEMP_PATH = 30  # Ray's sockets lie 70 characters below, and a socket's path may have 103


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def embedded_cluster(cpus: int, gpus: int) -> Iterator[None]:
    short = len(tempfile.gettempdir()) + len("/qkv12345678") <= MAX_TEMP_PATH
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        tempfile.TemporaryDirectory("", "qkv", None if short else "/tmp", True) as folder,
        _environment(LOOPBACK_ONLY | NO_REPORTS | token),
    ):
        import ray

        # The metadata query has no switch, but is skipped when this file is in the head's home.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        real_home = str(Path.home())
        try:
            with _environment({"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    runtime_env={"env_vars": {"HOME": real_home}},
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=folder,
                )
            yield
        finally:
            ray.shutdown()


def _host(address: str) -> str | None:
    """Check that something listens there: Ray would keep trying for minutes."""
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
            "run on one of the cluster's machines; progress cannot stream over ray:// or http://"
        )
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except OSError as error:
        raise InputError(f"--address {address}: {error}; check that Ray's head is up") from None
    return host


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    """The nodes need the same Python packages; qkvbench's own code is sent to them."""
    local = _host(address) in ("127.0.0.1", "localhost", "::1")
    with _environment(NO_REPORTS | (LOOPBACK_ONLY if local else {})):
        import ray
        from ray.exceptions import AuthenticationError

        root = Path(orchestrator.__file__).parent.parent
        packages = [str(root / name) for name in ("qkvbench", "orchestrator", "workers")]
        try:
            ray.init(
                address=address,
                runtime_env={"py_modules": packages, "excludes": ["__pycache__"]},
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except AuthenticationError:
            raise InputError(
                f"--address {address}: the cluster wants its token; set RAY_AUTH_TOKEN to it"
            ) from None
        except ConnectionError as error:
            raise InputError(f"--address {address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()
