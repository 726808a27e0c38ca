from tests.released_models import make_model, released_keys
from tests.suites import cli, run_here, select


def test_save_sends_no_one_to_an_engine_for_a_cache_that_none_has(tmp_path):
    make_model(tmp_path / "model")
    keys = released_keys(tmp_path, variants="[fp8, {name: evicted, keep: 16}]", seeds="[0]")
    assert run_here(tmp_path, **keys).status == 0
    for name, run in select(tmp_path, "SELECT variant, run_id FROM results"):
        done = cli("save", run, tmp_path / name, "--db", tmp_path / "r.db")
        assert ("your engine" if name == "fp8" else "qkvbench.Cache") in done.out + done.err
