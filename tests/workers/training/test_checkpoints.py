import errno
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from tests.support import corpus, train_job
from workers import storage as storage_module
from workers.data.inputs import Inputs
from workers.mixers.base import Mixer
from workers.model.weights import initial_model
from workers.run import run_job
from workers.spec.events import CurvePoint, Notice
from workers.spec.jobs import Placement
from workers.storage import Storage, StorageError
from workers.training.checkpoints import PARTS, Checkpoints
from workers.training.ranks import Ranks

EVERY_STEP = Placement(checkpoint_seconds=0)


def run(job, storage, stop_at=None, placement=EVERY_STEP):
    events = []
    for event in run_job(job, placement, Inputs(corpus()), storage):
        events.append(event)
        if isinstance(event, CurvePoint) and event.step == stop_at:
            break
    return events


def numbers(events):
    speedless = replace(events[-1].result, train_tokens_per_second=None, train_utilisation=None)
    name = speedless.weights.rpartition("/")[2]  # it is their hash
    curve = [event for event in events if isinstance(event, CurvePoint)]
    return replace(speedless, weights=name), events[-1].details, curve


@pytest.mark.parametrize("recipe", ["classic", "modern"])
@pytest.mark.parametrize(
    ("variant", "steps", "stop_at"),
    [("mha", 8, 5), ("dsa", 8, 3), ("hybrid-deltanet", 8, 5), ("mqa", 202, 100)],
)
def test_a_resumed_job_ends_bit_for_bit_as_an_undisturbed_one(
    tmp_path, variant, steps, stop_at, recipe
):
    job = train_job(variant, steps=steps, dropout=0.1, name=recipe)
    whole = run(job, Storage(str(tmp_path / "whole")), placement=Placement())
    run(job, storage := Storage(str(tmp_path / "cut")), stop_at)
    torch.manual_seed(99)
    resumed = run(job, storage, placement=Placement())
    assert Notice(f"going on from its checkpoint at step {stop_at - 1}") in resumed
    assert numbers(resumed) == numbers(whole)


def test_a_url_keeps_checkpoints_and_in_the_end_only_weights_that_load(tmp_path):
    job, storage = train_job(), Storage(f"memory://{tmp_path.name}")
    run(job, storage, stop_at=5)
    resumed = run(job, storage)
    assert Notice("going on from its checkpoint at step 4") in resumed
    storage.drop_checkpoints(job.id)
    files = storage_module.fsspec.filesystem("memory")
    (path,) = files.find(f"/{tmp_path.name}")
    assert resumed[-1].result.weights == f"memory:/{path}"
    model = initial_model(job.model, seed=1)
    assert not model.load_state_dict(safetensors.torch.load(files.cat_file(path))).missing_keys


def test_a_full_disk_keeps_the_last_checkpoint_whole(tmp_path, monkeypatch):
    job, storage = train_job(), Storage(str(tmp_path / "cut"))
    run(job, storage, stop_at=5)

    def half(tensors, path, _metadata):
        path.write_bytes(safetensors.torch.save(tensors)[:1000])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(safetensors.torch, "save_file", half)
        full.setattr(storage_module, "PAUSE_SECONDS", 0)
        stopped = run(job, storage)[-1]
    assert stopped.status == "cancelled"
    assert "No space left" in stopped.error
    assert [path.name for path in tmp_path.glob("cut/*/*")] == ["checkpoint-cpu.safetensors"]
    assert numbers(run(job, storage)) == numbers(run(job, Storage(str(tmp_path / "whole"))))


def test_an_error_shows_no_password():
    with pytest.raises(StorageError) as caught:
        Storage("nothing://me:s3cret@127.0.0.1/runs?key=s3cret").holds("x")
    assert "nothing://127.0.0.1/runs" in str(caught.value)
    assert "s3cret" not in str(caught.value)


def test_a_job_with_no_step_left_is_scored_with_its_mixers_as_the_last_step_left_them(
    tmp_path, monkeypatch
):
    job, storage, seen = train_job(), Storage(str(tmp_path)), []
    run(job, storage)
    monkeypatch.setattr(Mixer, "begin_step", lambda _, progress: seen.append(progress))
    assert run(job, storage)[-1].status == "done"
    assert seen == [7 / 8] * 2


def test_a_checkpoint_that_names_another_file_as_its_part_does_not_get_it_deleted(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    checkpoints = Checkpoints(Storage(str(tmp_path / "s")), "job", "cpu", Ranks(Placement()))
    checkpoints.save({}, {PARTS: ["../../notes.txt"]})
    with checkpoints.latest():
        pass
    checkpoints.save({}, {})
    assert notes.read_text() == "mine"
