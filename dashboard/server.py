"""Serving the pages to this machine alone, with nothing sent elsewhere."""

import socket
import sys
from importlib.util import find_spec
from pathlib import Path

from orchestrator.store.connection import locate
from workers.errors import InputError

HOST = "127.0.0.1"
OPTIONS = {
    "server.address": HOST,
    "server.allowedHosts": [HOST, "localhost"],
    "server.headless": True,
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "viewer",
    "logger.hideWelcomeMessage": True,
}


def stop_address_lookups() -> None:
    """On a request from a foreign origin, Streamlit would ask the internet for its own address."""
    from streamlit import net_util

    for lookup in ("get_external_ip", "get_internal_ip"):
        setattr(net_util, lookup, lambda: HOST)


def serve(db: str, port: int) -> None:
    if not find_spec("streamlit"):
        raise InputError("Streamlit is not installed; run `pip install streamlit altair`")
    path = locate(db).url
    locate(db).revision()
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(f"--port {port}: {error.strerror}; choose another") from None

    from streamlit.web import bootstrap

    stop_address_lookups()
    options = OPTIONS | {"server.port": port}
    bootstrap.load_config_options(options)
    print(f"The dashboard is at http://{HOST}:{port}; Ctrl-C stops it.", file=sys.stderr)
    bootstrap.run(str(Path(__file__).with_name("app.py")), False, [str(path)], options)
