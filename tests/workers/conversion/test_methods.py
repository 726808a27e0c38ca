"""A conversion loses nothing where nothing need be lost, and beats the naive one elsewhere."""

import numpy as np
import pytest
import torch

from tests.released_models import VOCAB, make_model
from tests.support import cached_logits
from tests.workers.released.test_loading import opened, ours
from workers.conversion.layer import Statistics
from workers.conversion.model import convert, layer_statistics, with_mixers
from workers.conversion.registry import CONVERSIONS
from workers.conversion.targets import released_variant
from workers.spec.data import LanguageData
from workers.spec.jobs import ConvertedWeights
from workers.spec.variants import Catalogue
from workers.tasks.base import Watched
from workers.tasks.language import divergence
from workers.training.optimisers import recovery_step_sizes

TEXT = {"train": np.random.default_rng(0).integers(VOCAB, size=1200)}
TOKENS = torch.from_numpy(np.random.default_rng(1).integers(VOCAB, size=(3, 50)))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in ("llama", "qwen2", "qwen3", "gpt2"):
        make_model(folder / family, family)
    return folder


def converted(folder, variant, released=None, name=""):
    """`name` keeps the calibration of edited weights apart from that of the model's own."""
    model, released = opened(folder), released or ours(folder)
    spec = released_variant(
        Catalogue().design({"name": "test"} | variant), model.config.model
    ).model
    corpus = LanguageData(tokenizer="", vocab=VOCAB, fingerprint=name)
    conversion = ConvertedWeights(
        released=model.weights, model=spec, corpus=corpus, calibration_tokens=1024, dtype="float32"
    )
    return with_mixers(released, spec, Watched(convert(conversion, released, TEXT)).finish())


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        *((family, {"kind": "low-rank", "rank": 64}) for family in ("llama", "qwen2", "qwen3")),
        ("gpt2", {"kind": "low-rank", "rank": 96}),
        *((family, {"kind": "mha"}) for family in ("qwen2", "qwen3")),
        ("llama", {"kv_heads": 2}),
    ],
    ids=str,
)
def test_a_conversion_that_removes_nothing_gives_the_released_logits(folders, family, variant):
    expected = ours(folders / family)(TOKENS)
    torch.testing.assert_close(
        converted(folders / family, variant)(TOKENS), expected, atol=2e-4, rtol=0
    )


def plant(model, shares_heads, shares_values):
    """Make the heads, or the values, functions of the first key head that a conversion can fold."""
    for mixer in model.mixers:
        parts, dim = mixer.project.named(mixer.project.weight), mixer.head_dim
        if mixer.project.bias is not None:
            mixer.project.bias.zero_()
        keys, values = (parts[name].unflatten(0, (-1, dim)) for name in ("key", "value"))
        for head in range(1, len(keys)) if shares_heads else ():
            turns = [torch.tensor([[a, -b], [b, a]]) for a, b in torch.randn(dim // 2, 2).tolist()]
            keys[head] = torch.block_diag(*turns) @ keys[0]
            values[head] = torch.randn(dim, dim) / 4 @ values[0]
        if shares_values:
            values[:] = torch.randn(len(keys), dim, dim) / 4 @ keys
    return model


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("kind", "planted"), [("mqa", (True, False)), ("q-k=v", (False, True))])
def test_redundancy_that_is_planted_is_found_exactly(folders, family, kind, planted):
    released = plant(ours(folders / family), *planted)
    model = converted(folders / family, {"kind": kind}, released, kind)
    assert divergence(model(TOKENS), released(TOKENS)).mean() < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize("kind", ["mqa", "q-k=v", "q-mqa"])
def test_a_conversion_is_closer_than_averaging(folders, family, kind):
    released, model = ours(folders / family), converted(folders / family, {"kind": kind})
    expected = released(TOKENS)
    found = divergence(model(TOKENS), expected).mean()
    for mixer, own in zip(model.mixers, released.mixers, strict=True):
        mixer.out.weight.copy_(own.out.weight)
        for name, joined in mixer.project.state_dict().items():
            query, *rest = own.project.named(own.project.state_dict()[name]).values()
            rest = [sum(rest) / 2] if mixer.spec.key_is_value else rest
            if mixer.spec.kv_heads == 1:
                rest = [each.unflatten(0, (-1, own.head_dim)).mean(0) for each in rest]
            joined.copy_(torch.cat((query, *rest)))
    assert found < 0.9 * divergence(model(TOKENS), expected).mean()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize("conversion", CONVERSIONS, ids=lambda each: each.keys[0])
def test_each_conversion_shrinks_the_cache_and_gains_from_its_calibration(
    folders, family, conversion, monkeypatch
):
    released, model = ours(folders / family), converted(folders / family, conversion.example)
    assert model.new_cache(1, 50).measured_bytes() < released.new_cache(1, 50).measured_bytes()
    expected = released(TOKENS)
    torch.testing.assert_close(
        cached_logits(model, TOKENS, plain=True), model(TOKENS), atol=2e-3, rtol=0
    )

    def at_random(calibration, layer):
        size = len(layer_statistics(calibration, layer).mean)
        a, b = torch.randn(2, size, size, dtype=torch.float64)
        return Statistics(torch.zeros(size, dtype=torch.float64), a @ a.T, b @ b.T)

    monkeypatch.setattr("workers.conversion.model.layer_statistics", at_random)
    blind = converted(folders / family, conversion.example)
    calibrated, uncalibrated = (divergence(e(TOKENS), expected).mean() for e in (model, blind))
    assert calibrated < uncalibrated


def keys_and_values(mixer):
    """Return the rows of the projection that give z."""
    return mixer.project.weight[mixer.project.parts["query"] :]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
def test_low_rank_finds_a_planted_rank_exactly_and_loses_below_it(folders, family):
    released = ours(folders / family)
    for rows in map(keys_and_values, released.mixers):
        rows.copy_(torch.randn(len(rows), 12) @ torch.randn(12, rows.shape[1]) / 20)
    exact, short = (
        divergence(
            converted(folders / family, {"rank": rank}, released, "planted")(TOKENS),
            released(TOKENS),
        ).mean()
        for rank in (12, 11)
    )
    assert exact < 1e-5 < 1e-3 < short


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
def test_low_rank_is_closer_than_the_truncated_svd_of_the_weights(folders, family):
    expected, truncated = ours(folders / family)(TOKENS), ours(folders / family)
    for rows in map(keys_and_values, truncated.mixers):
        u, s, v = torch.linalg.svd(rows, full_matrices=False)
        rows.copy_(u[:, :24] * s[:24] @ v[:24])
    found = divergence(converted(folders / family, {"rank": 24})(TOKENS), expected).mean()
    assert found < 0.9 * divergence(truncated(TOKENS), expected).mean()


def test_recovery_takes_small_steps_where_a_matrix_s_products_cancel():
    plain, cancelling = torch.nn.Linear(64, 64, False), torch.nn.Linear(64, 64, False)
    cancelling.weight.data = plain.weight - plain.weight.mean(1, keepdim=True)
    layers, x = torch.nn.ModuleList([plain, cancelling]), 40 + torch.randn(1, 99, 64)
    sizes = recovery_step_sizes(layers, lambda: [each(x) for each in layers] and 0.1)
    size = plain.weight.square().mean().sqrt().item()
    assert sizes[plain] == pytest.approx(0.1 * size)
    assert sizes[cancelling] == pytest.approx(0.1 * size * 2 / 40, rel=0.1)
