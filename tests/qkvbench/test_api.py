import os

import pytest

import qkvbench
from tests.suites import DECODE, rows_of, write_suite


def test_run_returns_the_stored_rows_as_a_frame(tmp_path, new_store):
    db, suite = new_store(), write_suite(tmp_path, decode=DECODE)
    frame = qkvbench.run(suite, overrides=["seeds=0"], db=db, in_process=True)
    assert list(frame.variant) == ["mha", "q-mqa"]
    assert list(frame[frame.selected].loss) == rows_of(db, "SELECT loss FROM results")
    assert list(qkvbench.decode_results("small", db=db).batch) == [1, 1, 2, 2]
    assert qkvbench.query("SELECT COUNT(*) AS n FROM results", db=db).n.item() == 2
    with pytest.raises(qkvbench.InputError, match='did you mean "small"'):
        qkvbench.results("smal", db=db)


@pytest.mark.cluster
def test_a_run_on_ray_leaves_the_caller_as_it_was_and_passes_errors_on(tmp_path):
    before, db = dict(os.environ), tmp_path / "r.db"
    suite = write_suite(tmp_path, variants="mha", seeds="0")
    assert list(qkvbench.run(suite, db=db).status) == ["done"]
    assert dict(os.environ) == before
    with pytest.raises(qkvbench.InputError, match='did you mean "mha"'):
        qkvbench.run(suite, overrides=["variants=mhaa"], db=db)
