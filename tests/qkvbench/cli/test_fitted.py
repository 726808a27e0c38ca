"""Fitted formats, from a suite to the store, and back through `load`."""

import shutil
from pathlib import Path

import pytest
import torch

import qkvbench
from orchestrator.driver.launch import local_plan
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.suite.loading import load_suite
from tests.released_models import make_model
from tests.suites import cli, run_here, select, write_suite
from tests.support import prose
from workers.errors import InputError
from workers.scoring import loss
from workers.weights import building

SCALE = "{model: model, context: 48, calibration_tokens: 480, backend: %s}"
RELEASED = {
    "variants": "[fit8, fit3, {name: mixed, cache: {keys: [fit5, none], values: int2}}]",
    "tasks": "{text: {kind: language, corpus: corpus.txt, test: test.txt}}",
    "seeds": "[0]",
    "train": "{}",
}
TOKENS = torch.arange(40)[None] * 7 % 250


def run(folder, monkeypatch, **keys):
    """Run a suite. Return how often it calibrated, and the logits of each model that it scored."""
    fits, logits = [], []
    fit_matrices, evaluate = building.fit_matrices, loss.evaluate

    def scoring(backend, task, split, *arguments):
        if split == "test":
            logits.append(backend.logits(backend.read(TOKENS)[0]))
        return evaluate(backend, task, split, *arguments)

    with monkeypatch.context() as patched:
        patched.setattr(building, "fit_matrices", lambda *a: fits.append(a) or fit_matrices(*a))
        patched.setattr(loss, "evaluate", scoring)
        done = run_here(folder, **keys)
    assert done.status == 0, done.err
    return len(fits), logits


def loaded_logits(folder, variant):
    (run_id,) = select(folder, f"SELECT run_id FROM results WHERE variant = '{variant}'")
    backend = qkvbench.load(run_id, db=folder / "r.db").backend
    return backend.logits(backend.read(TOKENS)[0])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QKVBENCH_DATA", str(tmp_path / "data"))
    make_model(tmp_path / "model")
    (tmp_path / "test.txt").write_text(prose(100)[::-1])
    return tmp_path


def test_both_backends_fit_a_released_model_once_and_alike(folder, monkeypatch):
    scales = f"{{ours: {SCALE % 'native'}, theirs: {SCALE % 'transformers'}}}"
    assert run(folder, monkeypatch, scales=scales, **RELEASED)[0] == 2
    ours, theirs = (
        dict(select(folder, f"SELECT variant, kl FROM results WHERE scale = '{scale}'"))
        for scale in ("ours", "theirs")
    )
    assert ours == pytest.approx(theirs, rel=0.1)
    assert 0 < 20 * ours["fit8"] < ours["fit3"]
    sizes = "SELECT cache_bytes, shared_cache_bytes FROM results WHERE variant = 'fit3'"
    heads = 2 * 2 * 2  # of keys and values, in two layers
    assert set(select(folder, sizes)) == {(heads * 48 * (6 + 2), heads * 4 * (2 * 256 + 3 * 16))}


def test_a_trained_model_trains_once_and_loads_with_the_matrices_that_were_scored(
    folder, monkeypatch
):
    variants = "[mha, fit3, {name: exact, cache: fit2, recent: 4, sinks: 1}]"
    fits, scored = run(folder, monkeypatch, variants=variants, seeds="[0]")
    assert fits == 1
    assert len(set(select(folder, "SELECT weights FROM results"))) == 1
    kept = loaded_logits(folder, "fit3")
    assert sum(torch.allclose(kept, each, atol=1e-6) for each in scored) == 1

    assert cli("prune", "--db", folder / "r.db", "--yes").status == 0
    files = select(folder, "SELECT matrices FROM runs WHERE matrices IS NOT NULL")
    assert len(files) == 2
    for file in files:
        Path(file).unlink()
    torch.testing.assert_close(loaded_logits(folder, "fit3"), kept)
    shutil.rmtree(folder / "data")
    with pytest.raises(InputError, match="matrices of its fitted format are missing"):
        loaded_logits(folder, "fit3")


def test_the_id_follows_the_calibration_s_text_and_size_and_no_other_variant_s_does(folder):
    def ids(tokens):
        scales = f"{{ours: {(SCALE % 'native').replace('480', tokens)}}}"
        keys = RELEASED | {"variants": "[int3, fit3]", "scales": scales}
        file = load_suite(write_suite(folder, **keys))
        return [run.job.id for run in local_plan(file, resolve_entries(file)).runs]

    found = [ids("480"), ids("480"), ids("960")]
    (folder / "corpus.txt").write_text(prose().title())
    plain, fitted = zip(*found, ids("480"), strict=True)
    assert (len(set(plain)), len(set(fitted))) == (1, 3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tasks": "{text: {kind: language, test: test.txt}}"}, "fit8 needs text to calibrate on"),
        ({"variants": "[{name: b, cache: fit4, balance: true}]"}, "b: balance: a fitted format"),
    ],
)
def test_what_cannot_be_fitted_is_refused_before_any_work(folder, keys, message):
    done = run_here(folder, scales=f"{{ours: {SCALE % 'auto'}}}", **RELEASED | keys)
    assert done.status == 2
    assert message in done.err
