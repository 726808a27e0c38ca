"""In bfloat16, the measures of a released model agree with those in float32."""

import pytest
import torch

import qkvbench
from tests.released_models import make_model, released_keys
from tests.suites import run_here, select

VARIANTS = ["released", "{name: lossless, kind: low-rank, rank: 96}"]
VARIANTS += ["int8", "int4", "float8", "float16", "bfloat16", "fit6"]
SCALES = "{s: {model: model, context: 64, calibration_tokens: 512}}"
KEY = "{pass_key: [96], trials: 1, depths: 2}"
TASKS = f"{{t: {{corpus: corpus.txt, tests: {{text: test.txt, key: {KEY}}}}}}}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose logits are all near -100, as GPT-2's are, and whose weights fit bfloat16."""
    folder = tmp_path_factory.mktemp("bfloat16")
    model = make_model(folder / "model", "gpt2", tie_word_embeddings=False)
    model.lm_head.weight[:, 0] = 1
    model.transformer.ln_f.bias[0] = -100
    model.bfloat16().save_pretrained(folder / "model")
    return folder


def results(folder, precision, variants=VARIANTS, train=""):
    keys = {"variants": f"[{', '.join(variants)}]", "scales": SCALES, "tasks": TASKS}
    done = run_here(
        folder, **released_keys(folder, **keys, train=f"{{precision: {precision}, {train}}}")
    )
    assert done.status == 0, done.err
    return qkvbench.results(db=folder / "r.db").set_index(["task", "variant"])


@pytest.fixture(scope="module")
def both(folder):
    return results(folder, "float32"), results(folder, "bfloat16")


def test_every_format_scores_as_in_float32(both):
    exact, halved = (each.loc["t/text"] for each in both)
    assert list(halved.status) == ["done"] * len(VARIANTS)
    assert list(halved.kl) == pytest.approx(list(exact.kl), rel=0.1, abs=3e-4)
    assert list(halved.top_agreement) == pytest.approx(list(exact.top_agreement), abs=0.03)
    assert list(halved.loss) == pytest.approx(list(exact.loss), abs=5e-3)
    exact, halved = (each.loc["t/key"].drop("int4") for each in both)
    assert list(halved.loss) == pytest.approx(list(exact.loss), abs=0.05)


def test_the_floor_is_what_a_lossless_conversion_scores(both):
    exact, halved = (each.loc["t/text", "lossless"] for each in both)
    assert exact.kl < halved.kl / 20
    assert halved.kl / 2 < halved.kl_floor < 2 * halved.kl
    assert halved.top_agreement_ceiling == pytest.approx(halved.top_agreement, abs=0.02)
    assert both[0].kl_floor.isna().all()


def test_the_loss_of_a_recovery_is_no_rounding_noise(folder):
    results(folder, "bfloat16", VARIANTS[:2], "tokens: 128")
    losses = select(folder, "SELECT loss FROM curve_points")
    assert len(losses) >= 2
    assert max(losses) < 1e-3


def test_a_loaded_model_has_the_logits_of_float32(folder, both):
    exact, halved = (
        qkvbench.load(each.run_id["t/text", "released"], db=folder / "r.db") for each in both
    )
    tokens = torch.arange(60)[None]
    feed, expected = halved.backend.start_generation(1, 60), exact(tokens)[0].log_softmax(-1)
    decoded = torch.cat([feed(token).view(1, -1) for token in tokens.split(1, 1)])
    for found in halved(tokens)[0], decoded:
        error = found.float().log_softmax(-1) - expected
        assert error.abs().mean() < 0.03  # logits in bfloat16 are off by 0.125 on average
