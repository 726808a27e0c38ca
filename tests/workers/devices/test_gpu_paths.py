"""What a GPU would do, as far as real exceptions and tensors without storage can show it."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.exc import InductorError
from torch._subclasses import FakeTensorMode

from tests.support import corpus, loud_model, model_spec, train_job
from workers.data.inputs import Inputs
from workers.devices import hardware
from workers.devices.device_lock import lock_device
from workers.kernels import softmax
from workers.model import decoding
from workers.model.weights import build_model
from workers.run import run_job
from workers.scoring import scorer
from workers.spec.events import Finished
from workers.spec.jobs import Placement
from workers.spec.variants import CAUSAL_NAMES
from workers.training.trainer import Trainer

FULL = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def caused_by(cause):
    error = RuntimeError("autotuning failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (FULL, True),
        (BackendCompilerFailed(print, FULL, None), True),
        (InductorError(MemoryError(), None), True),
        (caused_by(FULL), True),
        (torch.AcceleratorError("CUDA error: out of memory"), True),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (torch.distributed.DistBackendError("Cuda failure 2 'out of memory'"), True),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), False),
        (InductorError(ValueError("no such kernel"), None), False),
    ],
    ids=lambda each: type(each).__name__,
)
def test_every_form_of_running_out_of_memory_is_recognised(error, expected):
    assert hardware.is_out_of_memory(error) == expected


@pytest.mark.parametrize(
    ("dtype", "width", "shared"),
    [(torch.bfloat16, 64, True), (torch.float32, 64, False), (torch.bfloat16, 32, False)],
)
def test_only_flash_attention_is_given_shared_heads(monkeypatch, dtype, width, shared):
    """Torch would pass any other case to its math kernel, which holds every score."""
    seen = []

    def sdpa(query, keys, values, *_, enable_gqa, **__):
        seen.append((enable_gqa, keys.shape[1], values.shape[1]))
        raise StopIteration

    monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)
    with FakeTensorMode():
        query, keys, values = (
            torch.empty(1, heads, 16_384, dim, dtype=dtype, device="cuda")
            for heads, dim in ((32, 64), (8, 64), (8, width))
        )
        with pytest.raises(StopIteration):
            softmax.attend(query, keys, values, None, 1.0)
    assert seen == [(True, 8, 8) if shared else (False, 32, 32)]


def test_an_inspection_runs_only_the_tokens_that_it_measures(monkeypatch):
    trainer, lengths = Trainer(train_job(model=model_spec("mqa")), Placement(), corpus()), []
    whole = trainer.scorer.inspect().maps
    trainer.model.blocks[0].register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[:2]))
    monkeypatch.setattr(scorer, "SAMPLE_TOKENS", 48)
    assert trainer.scorer.inspect().maps == whole
    assert lengths == [(1, 48)]


@pytest.fixture
def two_gpus(monkeypatch):
    """Both are visible, as Ray Train arranges it. `current` is the rank's own."""
    gpus = SimpleNamespace(current=0)

    def properties(device=None):
        return SimpleNamespace(uuid=f"GPU-{gpus.current if device is None else device}")

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    return gpus


def test_each_rank_locks_its_own_gpu(two_gpus):
    with ExitStack() as held:
        two_gpus.current = 1
        assert list(lock_device(held, "cuda", alone=False)) == []
        assert "waiting" in next(lock_device(held, "cuda", alone=True)).text
        two_gpus.current = 0
        assert next(lock_device(held, "cuda", alone=True), None) is None


def test_a_job_on_a_gpu_may_not_use_cudnn_s_attention(two_gpus, monkeypatch):
    def stop(*_):
        raise ValueError(f"cuDNN: {torch.backends.cuda.cudnn_sdp_enabled()}")

    monkeypatch.setattr("workers.run.device_name", str)
    monkeypatch.setattr("workers.run.require_passed_checks", stop)
    *_, end = run_job(train_job(), Placement(device="cuda"), Inputs(corpus()))
    assert isinstance(end, Finished)
    assert "cuDNN: False" in end.error
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("cuda", "advice"), [(None, "a CUDA build"), ("13.0", "580 or later")])
def test_a_torch_that_sees_no_gpu_says_whether_it_or_the_driver_is_at_fault(
    monkeypatch, cuda, advice
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(hardware.InputError, match=advice):
        hardware.device_name.__wrapped__("cuda")


def test_a_machine_without_a_c_compiler_is_told_what_triton_needs(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(hardware.sysconfig, "get_config_var", lambda _: tmp_path)
    with pytest.raises(hardware.UnfitMachineError, match=r"\(gcc\) and Python's headers"):
        hardware.require_c_compiler()
    monkeypatch.setenv("CC", "cc")
    (tmp_path / "Python.h").touch()
    hardware.require_c_compiler()


@pytest.mark.parametrize(
    ("limit", "passes"), [(50, [(2, 20), (1, 20)]), (15, [(1, 15), (1, 5)] * 3)]
)
def test_a_prefill_is_split_by_sequence_before_it_is_split_in_time(monkeypatch, limit, passes):
    model, prompts, seen = loud_model("hybrid-mamba2"), torch.randint(256, (3, 20)), []
    whole, parts = model.new_cache(3, 30), model.new_cache(3, 30)
    expected = decoding.prefill(model, whole, prompts)
    monkeypatch.setitem(decoding.PREFILL_TOKENS, "cpu", limit)
    model.blocks[0].register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[:2]))
    torch.testing.assert_close(decoding.prefill(model, parts, prompts), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(parts.tensors, whole.tensors, atol=1e-4, rtol=0)
    assert (seen, parts.length) == (passes, 20)


@pytest.mark.parametrize("variant", ["cla-2", pytest.param("dsa", marks=pytest.mark.slow)])
def test_further_layers_need_no_further_compilation(variant):
    graphs = []
    for layers in (4, 8):
        job, compiled = train_job(model=model_spec(variant, layers=layers, context=16)), []
        trainer = Trainer(job, Placement(compile=True), corpus())
        with torch.compiler.set_stance(force_backend=lambda g, _, own=compiled: own.append(g) or g):
            trainer.step(0)
        graphs.append(len(compiled))
    assert 0 < graphs[0] == graphs[1]


FORMATS = [{"kind": "mla", "cache": "int4"}, {"cache": "int8"}, {"cache": "float8"}]


@pytest.mark.parametrize("variant", [*CAUSAL_NAMES, {"window": 9, "sinks": 2}, *FORMATS], ids=str)
def test_no_tensor_stays_behind_on_the_host(variant):
    """Like a GPU, the meta device refuses to compute with a tensor of the CPU."""
    model = build_model(model_spec(variant, context=16)).to("meta", torch.bfloat16)
    tokens, cache = torch.zeros(2, 12, dtype=torch.int64, device="meta"), model.new_cache(2, 16)
    with torch.no_grad():
        passes = [model(tokens), model(tokens, cache), model(tokens[:, :1], cache)]
    assert {(each.device.type, each.dtype) for each in passes} == {("meta", torch.bfloat16)}
