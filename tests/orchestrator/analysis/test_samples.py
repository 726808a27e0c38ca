"""A released model's figures and intervals, against `transformers` and a formula."""

import math

import numpy as np
import pytest
from scipy import stats

import qkvbench
from orchestrator.analysis.difference import Difference
from orchestrator.analysis.metrics import ACCURACY
from tests.released_models import (
    edit_config,
    make_model,
    released_keys,
    reloaded,
    their_tokenizer,
    window_losses,
)
from tests.suites import cli, write_suite


def test_variants_of_a_released_model_are_paired_window_by_window(tmp_path, new_store):
    db, folder = new_store(), tmp_path / "model"
    whole = make_model(folder, "mistral", sliding_window=None)
    done = cli("run", write_suite(tmp_path, **released_keys(tmp_path)), "--in-process", "--db", db)
    assert "paired window by window against released" in " ".join(done.out.split()), done.err
    edit_config(folder, sliding_window=4)
    stream = [0, *their_tokenizer(folder)((tmp_path / "test.txt").read_text()).input_ids]
    (base, sizes), (short, _) = (
        np.array(window_losses(model, stream, 32)).T for model in (whole, reloaded(folder))
    )
    assert sizes[-1] < sizes[0]
    change, n = (short - base).sum() / sizes.sum(), len(sizes)
    residuals = short - base - change * sizes  # the variance of a ratio (Cochran, 1977, ch. 6)
    margin = stats.t.ppf(0.975, n - 1) * residuals.std(ddof=1) / math.sqrt(n) / sizes.mean()
    released, variant = qkvbench.compare(db=db).itertuples()
    assert math.log(released.quality) == pytest.approx(base.sum() / sizes.sum(), abs=1e-5)
    assert [variant.change_low, variant.change, variant.change_high] == pytest.approx(
        [100 * math.expm1(change + sign * margin) for sign in (-1, 0, 1)], abs=1e-3
    )
    assert (variant.paired_by, variant.pairs, variant.model) == ("window", n, "model")

    # The same weights under another name, and other seeds, are the same jobs.
    edit_config(folder.rename(tmp_path / "moved"), sliding_window=None)
    keys = released_keys(tmp_path, scales="{small: {model: moved, context: 32}}", seeds="[5]")
    assert "Ran 0 of 2" in cli("run", write_suite(tmp_path, **keys), "--in-process", "--db", db).err
    assert set(qkvbench.results(db=db).model) == {"moved"}


@pytest.mark.parametrize(
    ("n", "answer"), [(20, "too few questions to say"), (400, "the same to within ±1 point")]
)
def test_equal_answers_to_a_few_questions_do_not_show_that_two_variants_are_the_same(n, answer):
    answers = dict(enumerate([0.0, 1.0] * (n // 2)))
    assert Difference(answers, answers, ACCURACY, unit="question").answer == answer
