"""One calibration fits the rows of every design, on both backends."""

import numpy as np
import pytest
import torch

from tests.released_models import make_model
from tests.support import BYTES, cached_logits, loud_model, model_spec
from tests.workers.backends.families import TOKENS, under
from tests.workers.backends.test_methods import small
from tests.workers.released.test_loading import opened, ours
from workers.backends.transformers import TransformersBackend
from workers.conversion import fitting
from workers.errors import InputError
from workers.spec.jobs import Calibration
from workers.tasks.base import Watched
from workers.tasks.language import divergence

TEXT = {"train": np.random.default_rng(0).integers(3, 30, size=2000)}


def fit(model, spec, tokens=320, context=None):
    calibration = Calibration(data=BYTES, tokens=tokens, context=context or spec.shape.context)
    return Watched(fitting.fit_matrices(model, spec, calibration, TEXT)).finish()


def in_format(model, cache, matrices):
    other = type(model)(model.spec.replace(cache=cache)).eval().requires_grad_(False)
    other.load_state_dict(model.state_dict())
    other.matrices = matrices
    return other


@pytest.mark.parametrize(
    "variant",
    [
        {"kind": "q-gqa-2", "cla": 2, "window": 9, "sinks": 2},
        {"share": "qk"},
        {"kind": "low-rank", "rank": 11},
        {"kind": "gta-2"},
        {"kind": "dsa"},
        {"kind": "hybrid-mamba2", "ratio": 1},
    ],
    ids=str,
)
@pytest.mark.packed
def test_each_design_loses_less_with_more_bits_and_decodes_as_it_scores(variant, device):
    model = loud_model(variant).to(device)
    tokens, matrices = torch.randint(3, 30, (2, 40)).to(device), fit(model, model.spec)
    coarse, fine = (in_format(model, each, matrices).to(device) for each in ("fit3", "fit8"))
    losses = [divergence(each(tokens), model(tokens)).mean() for each in (coarse, fine)]
    assert 0 < losses[1] < losses[0] / 10
    effect = (coarse(tokens) - model(tokens)).abs().mean()
    assert (cached_logits(coarse, tokens) - coarse(tokens)).abs().mean() < 0.05 * effect


@pytest.mark.parametrize("family", ["gpt_neox", "gemma4_text", "deepseek_v3", "qwen3_next"])
def test_each_kind_of_hosted_layer_is_fitted(family, monkeypatch):
    model, layout = small(family)
    spec = model_spec(context=32)
    monkeypatch.setattr(type(spec), "cache_layout", lambda _: layout)
    matrices = fit(plain := TransformersBackend(model, layout), spec, 160, context=48)

    def logits(backend):
        return backend.logits(backend.read(TOKENS).flatten(0, 1))

    found = [TransformersBackend(model, under(layout, cache=e), matrices) for e in ("fit3", "fit8")]
    coarse, fine = (divergence(logits(each), logits(plain)).mean() for each in found)
    assert 0 < fine < coarse / 10


def test_both_backends_find_the_same_matrices_every_time(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.spec.jobs.BALANCE_WINDOW", 32)
    theirs, spec = make_model(tmp_path, "qwen2"), opened(tmp_path).config.model
    native, again = (fit(ours(tmp_path), spec) for _ in range(2))
    hosted = fit(TransformersBackend(theirs, spec.cache_layout()), spec)
    assert len(native) == 2 * 2 * 3
    for name, each in native.items():
        assert torch.equal(each, again[name])
        torch.testing.assert_close(hosted[name].abs(), each.abs(), atol=0.01, rtol=0.01)


def test_short_windows_fit_the_rotated_keys_of_a_long_text(monkeypatch):
    """A large bias in a slowly turning pair looks constant within one window."""
    monkeypatch.setattr("workers.spec.jobs.BALANCE_WINDOW", 16)
    model, tokens = loud_model(layers=1, biases=("qkv",)), torch.randint(3, 30, (1, 600))
    project = model.mixers[0].project
    project.named(project.bias)["key"].view(-1, 16)[:, 10] += 30
    near, far = (
        divergence(in_format(model, "fit4", matrices)(tokens), model(tokens)).mean()
        for matrices in (fit(model, model.spec, context=each) for each in (16, 600))
    )
    assert far < near / 3


def test_a_model_that_overflows_is_refused():
    model = loud_model()
    model.mixers[1].project.weight.fill_(torch.inf)
    with pytest.raises(InputError, match=r"^the model cannot be fitted: the keys of layer 0"):
        fit(model, model.spec)
