import socket
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from streamlit import config
from streamlit.web import bootstrap
from streamlit.web.server.server_util import is_url_from_allowed_origins

from dashboard.server import stop_address_lookups
from tests.suites import cli


@pytest.fixture
def started(monkeypatch):
    """What Streamlit would be started with. Nothing listens."""
    calls = []
    monkeypatch.setattr(bootstrap, "load_config_options", lambda options: None)
    monkeypatch.setattr(bootstrap, "run", lambda _, __, *given: calls.append(given))

    def unbound(address, **options):
        return nullcontext(Mock(getsockname=lambda: address))

    monkeypatch.setattr(socket, "create_server", unbound)
    return calls


def test_by_default_it_is_private_and_sends_nothing(started, tmp_path):
    done = cli("dashboard", "--db", tmp_path / "r.db")
    ((_, options),) = started
    assert options["server.address"] == "127.0.0.1"
    assert options["server.allowedHosts"] == ["127.0.0.1", "localhost"]
    assert options["browser.gatherUsageStats"] is False
    assert set(options) <= set(config.get_config_options())
    assert "warning" not in done.err


def test_any_other_address_comes_with_a_warning_that_there_is_no_login(started, tmp_path):
    done = cli("dashboard", "--db", tmp_path / "r.db", "--host", "0.0.0.0")
    assert started[0][1]["server.address"] == "0.0.0.0"
    assert done.err.startswith("warning: the dashboard has no login")


def test_a_port_in_use_is_refused_in_a_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("dashboard", "--db", tmp_path / "r.db", "--port", taken.getsockname()[1])
    assert done.status == 2
    assert done.err.endswith("Address already in use; choose another\n")


def test_a_foreign_origin_is_refused_without_asking_the_internet(monkeypatch):
    opened = []

    def no_socket(*args, **options):
        opened.append(args)
        raise OSError("blocked by the test")

    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, no_socket)
    stop_address_lookups()
    assert not is_url_from_allowed_origins("http://elsewhere.invalid")
    assert opened == []
