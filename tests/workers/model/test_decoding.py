import pytest
import torch

from tests.support import cached_logits, loud_model, model_spec
from workers.kernels.cpu.tape import BLAS_ROWS
from workers.model import decoding
from workers.model.decoding import Decoding, prefill
from workers.timing.bench import DecodeBenchmark


@pytest.mark.parametrize("variant", ["q-gqa-2", "local-global", "hybrid-kda"])
def test_greedy_decoding_continues_a_prompt_as_the_full_pass_would(variant, device, monkeypatch):
    monkeypatch.setitem(decoding.PREFILL_TOKENS, device, 22)  # several chunks
    model, text = loud_model(variant).to(device), torch.randint(256, (2, 30), device=device)
    cache = model.new_cache(2, 40)
    decoder = Decoding(model, cache)
    generated = [prefill(model, cache, text).argmax(-1, keepdim=True)]
    generated.append(decoder.step(generated[0]).argmax(-1))
    generated += [decoder.step().argmax(-1) for _ in range(8)]
    for token in generated:
        assert torch.equal(token[:, 0], model(text)[:, -1].argmax(-1))
        text = torch.cat((text, token), dim=1)


@pytest.mark.parametrize("variant", ["mqa", "mamba2"])
def test_a_batch_that_is_large_enough_for_blas_decodes_as_the_full_pass(variant):
    model = loud_model(variant, ffn=288)  # BLAS takes only a matrix this large.
    tokens = torch.randint(256, (BLAS_ROWS, 30))
    torch.testing.assert_close(cached_logits(model, tokens), model(tokens), atol=2e-4, rtol=2e-4)


@pytest.mark.packed
def test_the_kernel_that_ran_is_named(device):
    def kernel(variant, dtype=torch.float32, plain=False):
        model = loud_model(variant).to(device, dtype)
        return Decoding(model, model.new_cache(1, 8), plain).kernel

    fast = {"cpu": "numba", "cuda": "triton"}[device]
    assert kernel("dsa") == kernel("mamba2") == fast
    assert kernel("mha", plain=True) == "plain"
    unrotated = {"share": "kv", "unrotated_value": True}
    assert kernel(unrotated) == kernel({"kind": "dsa", "cache": "int8"}) == fast
    assert kernel(unrotated | {"cache": "int4"}) == "plain"
    assert kernel("mha", torch.bfloat16) == ("triton" if device == "cuda" else "numba")


def test_a_mixer_that_does_its_own_mixing_is_marked():
    model = loud_model("mha")
    model.mixers[1].forward = lambda x, step: x.tanh()
    assert Decoding(model, model.new_cache(1, 8)).kernel == "numba+plain"


@pytest.mark.parametrize(
    "variant", ["gqa-2", "q-k=v", "gated", "swa", "mla", "kda", "lightning", "mamba2", "linear"]
)
def test_bfloat16_decoding_stays_near_the_float32_pass(variant, device):
    model, tokens = (
        loud_model(variant).bfloat16().to(device),
        torch.randint(256, (2, 60), device=device),
    )
    found = cached_logits(model, tokens)[:, -20:].float()
    assert "plain" not in Decoding(model, model.new_cache(2, 60)).kernel
    expected = model.float()(tokens)[:, -20:]
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("style", ["llama", "gpt2"])
@pytest.mark.parametrize("batch", [1, 3, 8, BLAS_ROWS])
def test_bfloat16_weights_are_read_as_they_are_and_lose_nothing_more(style, batch):
    model = loud_model({"kv_heads": 2, "cache": "int8"}, style=style, ffn=75).bfloat16()
    model.norm.float()  # as in a released model
    token = torch.randint(256, (batch, 1))
    found = Decoding(model, model.new_cache(batch, 8)).step(token).clone()
    expected = Decoding(model.float(), model.new_cache(batch, 8)).step(token)
    assert (found - expected).norm(dim=-1).median() < 1e-5 * expected.norm(dim=-1).median()


def test_a_step_keeps_no_wider_copy_of_a_linear_layer():
    bench = DecodeBenchmark(model_spec(width=256, vocab=4096), 8, 1, "cpu", "bfloat16")
    bench.model.norm.float()
    assert bench.decoding_bytes() < 0.1 * bench.weight_bytes


def test_a_step_past_the_capacity_is_refused():
    model = loud_model("mha")
    decoder = Decoding(model, model.new_cache(1, 1))
    decoder.step()
    with pytest.raises(ValueError, match="do not fit"):
        decoder.step()
