from pathlib import Path

from orchestrator.shrink.answer import lines_of
from orchestrator.shrink.evidence import Evidence
from orchestrator.store.reader import Reader
from orchestrator.suite.question import Question
from tests.released_models import make_model, released_keys
from tests.suites import run_here, select

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_the_engines_are_answered_beside_a_plug_in_that_may_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    make_model(tmp_path / "model")
    keys = released_keys(
        tmp_path,
        plugins=f"[{EXAMPLES / 'row_min_max.py'}]",
        variants="[released, min-max4]",
        seeds="[0]",
    )
    done = run_here(tmp_path, **keys)
    assert done.status == 0, done.err
    monkeypatch.setattr("workers.spec.plugin._allowed", set())
    reader, suite = Reader(str(tmp_path / "r.db")), select(tmp_path, "SELECT suite FROM plans")[0]
    (line,) = lines_of(Evidence.around(reader, reader.runs(suite)[0]), Question())
    size = "SELECT cache_bytes FROM results WHERE variant = 'min-max4'"
    assert [line.record["cache_bytes"]] == select(tmp_path, size)
