"""The hub's real client, against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from workers.data.hub import MissingFileError, hub_file
from workers.errors import InputError

OLD, NEW = "1" * 40, "2" * 40


class Handler(BaseHTTPRequestHandler):
    """Each file of a model holds its own name and its commit."""

    def do_HEAD(self):
        hub, (revision, name) = self.server, self.path.split("/")[-2:]
        commit = hub.main if revision == "main" else revision
        body, status = json.dumps([name, commit]).encode(), 200
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        if hub.refusals.get(self.command):
            hub.refusals[self.command] -= 1
            status, headers = 429, {"Retry-After": "7"}
        elif name == "absent.json":
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        elif name == "absent-on-a-mirror.json":
            status, headers = 404, {}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.main, server.refusals, server.waits = OLD, {}, []
        server.model, address = f"team/{tmp_path.name}", f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr("time.sleep", server.waits.append)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def commit_of(hub, name):
    return json.loads(hub_file(hub.model, name).read_text())[1]


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_rate_limit_is_waited_out_for_each_file(hub, method):
    for name in ("config.json", "model.safetensors"):
        hub.refusals[method], hub.waits[:] = 4, []
        assert commit_of(hub, name) == OLD
        assert min(hub.waits) >= 7


def test_a_rate_limit_that_does_not_end_is_named(hub):
    hub.refusals["HEAD"] = 100
    with pytest.raises(InputError, match="429"):
        commit_of(hub, "config.json")


def test_a_model_s_files_come_from_one_commit_while_its_branch_moves(hub, tmp_path):
    assert commit_of(hub, "config.json") == OLD
    hub.main = NEW
    for name in ("absent.json", "absent-on-a-mirror.json"):
        with pytest.raises(MissingFileError):
            commit_of(hub, name)
    assert commit_of(hub, "tokenizer.json") == OLD
    (ref,) = Path(tmp_path).glob("*/refs/main")
    assert ref.read_text() == OLD  # so a later command goes on with the same commit
    ref.write_text(NEW)  # as another program's download does
    assert [commit_of(hub, name) for name in ("model.safetensors", "config.json")] == [OLD, OLD]
    assert json.loads(hub_file(f"{hub.model}@{NEW}", "config.json").read_text())[1] == NEW
