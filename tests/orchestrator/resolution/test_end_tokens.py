"""A released model stops at the end tokens of its generation_config.json."""

import json

import pytest
import torch

from orchestrator.resolution.released_model import open_config, with_weights
from tests.released_models import QUIZ, make_model, reloaded, their_tokenizer, write_quiz
from workers.backends.native import NativeBackend
from workers.data.downstream import downstream_source
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import Request
from workers.errors import InputError
from workers.released.loading import load_released
from workers.scoring.generation import LanguageModel
from workers.spec.settings import DownstreamTest

WRITING = QUIZ.replace("multiple_choice", "generate_until").replace("doc_to_choice: choices\n", "")


def opened(folder, ends):
    (folder / "model/generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return with_weights(open_config("model", 32, Request(folder)), Request(folder))[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ends")
    make_model(folder / "model")
    return folder


@pytest.mark.parametrize("listed", [False, True])
def test_generation_stops_where_transformers_stops_and_the_weights_keep_their_id(folder, listed):
    before, tokenizer = opened(folder, 0), their_tokenizer(folder / "model")
    prompt = torch.tensor([tokenizer("the quick").input_ids])
    free = reloaded(folder / "model").generate(prompt, max_new_tokens=12)[0].tolist()
    after = opened(folder, [0, free[-6]] if listed else free[-6])
    *theirs, _ = reloaded(folder / "model").generate(prompt, max_new_tokens=12)[0].tolist()
    module = load_released(after.config.model, after.files, "cpu", "float32")
    model = LanguageModel(NativeBackend(module), ModelTokenizer.of_arrays(after.files))
    ours = model.generate("the quick", 12)
    assert len(theirs) <= len(free) - 6
    assert ours == tokenizer.decode(theirs)[len(tokenizer.decode(prompt[0])) :]
    assert after.weights.weights_id == before.weights.weights_id


def test_only_tasks_that_generate_text_get_new_ids(folder):
    write_quiz(folder)
    (folder / "tasks/writing.yaml").write_text(WRITING.replace("acc_norm", "exact_match"))

    def data(task, ends):
        request = Request(folder, tokenizer=opened(folder, ends).tokenizer)
        return downstream_source(DownstreamTest(lm_eval=f"tasks/{task}.yaml"), request).data

    assert data("quiz", [0, 7]) == data("quiz", None)
    assert data("writing", [0, 7]) != data("writing", None) == data("writing", 0)


def test_an_end_token_that_is_no_number_is_refused(folder):
    with pytest.raises(InputError, match=r"generation_config\.json: eos_token_id is '</s>'"):
        opened(folder, "</s>")
