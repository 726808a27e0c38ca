import math

import pytest
import torch

from tests.dashboard.drawing import Drawn, words
from tests.released_models import make_model, prose, released_keys
from tests.suites import run_here, select
from workers.training.curve import Curve


def test_the_released_level_is_transformers_loss_on_the_sample_of_the_curve(tmp_path, monkeypatch):
    model = make_model(tmp_path / "model")
    samples, measure = [], Curve.validation_loss

    def recorded(curve):
        samples.append(curve.sample)
        return measure(curve)

    monkeypatch.setattr(Curve, "validation_loss", recorded)
    (tmp_path / "corpus.txt").write_text(prose(3000))
    keys = released_keys(tmp_path, variants="[released, mqa]", train="{tokens: 512, batch: 4}")
    keys["scales"] = "{small: {model: model, context: 32, calibration_tokens: 512}}"
    keys["tasks"] = "{text: {corpus: corpus.txt, test: test.txt}}"
    done = run_here(tmp_path, **keys)
    assert done.status == 0, done.err
    ((tokens, targets, *_),) = samples[-1]
    with torch.no_grad():
        logits = model(tokens).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).item()
    stored = select(tmp_path, "SELECT validation_loss FROM curve_points WHERE step = -1")
    assert stored == [pytest.approx(loss, rel=1e-5)]
    chart = Drawn("compare", tmp_path / "r.db").charts["Recovery"]
    assert f"released: {math.exp(loss):.4g}" in words(chart)
