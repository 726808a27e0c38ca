"""`shrink` from Python, on a standing Ray cluster and a real PostgreSQL."""

from pathlib import Path

import pytest

import qkvbench
from tests.released_models import make_model
from tests.servers import RayCluster
from tests.support import prose

pytestmark = pytest.mark.cluster


def test_its_rounds_give_the_answer_that_they_give_in_process(postgres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model(tmp_path / "model", head_dim=64)
    Path("book.txt").write_text(prose(3000))
    cluster, asked = RayCluster(), ("model", "book.txt")
    for name, value in cluster.token.items():
        monkeypatch.setenv(name, value)
    try:
        cluster.add_head()
        cluster.add_node()
        place = {"address": cluster.address, "db": postgres.new_database(), "storage": "none"}
        there = qkvbench.shrink(*asked, engine="vllm", **place).engines["vllm"]
    finally:
        cluster.close()
    here = qkvbench.shrink(*asked, engine="vllm", in_process=True).engines["vllm"]
    assert (there["flags"], there["confirmed"]) == (here["flags"], True)
    assert there["kl"] == pytest.approx(here["kl"], rel=0.01)
