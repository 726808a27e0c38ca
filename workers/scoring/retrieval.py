"""Asks several questions of one cached prompt. An answer is right if greedy decoding gives it.

A question that the released model gets wrong says nothing about a variant, so `retrieval` counts
only the others.
"""

import copy
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workers.backends.logits import by_token
from workers.backends.protocol import Backend
from workers.data.arrays import Arrays
from workers.errors import InputError
from workers.scoring.items import mean_of, numbered
from workers.spec.cache import CacheLayout
from workers.spec.events import Breakdown, Score
from workers.tasks.base import Scores, integers, predicted

DEPTH_BIN = 25  # per cent


@dataclass(frozen=True)
class Answers:
    """A model's loss on each question's whole answer, and whether it gave that answer."""

    nats: NDArray[np.float64]
    right: NDArray[np.bool_]
    is_own: bool = False
    """For the released model's, whether it is the scored model, which then need not run again."""


def require_compression(layout: CacheLayout, prompt: int) -> None:
    """Refuse a single compression that would come after the start of a question, or never."""
    for budget in (slot.budget for slot in layout.slots if slot.budget):
        if budget.keep < prompt < budget.every:
            raise InputError(
                f"every: this test's shortest prompt has {prompt:,} tokens, so a compression after "
                f"{budget.every:,} would not come before its question; write `every: {prompt}`"
            )


def ask(backend: Backend, arrays: Arrays, context: int) -> Generator[float, None, Answers]:
    """Answer every question, and yield the share that is done."""
    prompt_of, lengths, answers = arrays["questions"].T[:3].tolist()
    questions = integers(arrays["question_tokens"]).split(lengths)
    prompts = integers(arrays["prompt_tokens"]).split(arrays["prompts"].tolist())
    found = Answers(np.zeros(len(questions)), np.zeros(len(questions), bool))
    for number, prompt in enumerate(prompts):
        cache = backend.new_cache(1, context)
        backend.read(prompt[None], cache)
        for index in np.flatnonzero(np.equal(prompt_of, number)):
            # A recurrent state or an eviction cannot be undone, so each question gets a copy.
            tokens, answer = questions[index], slice(-answers[index], None)
            features = backend.read(tokens[None, :-1], copy.deepcopy(cache))[0]
            figures = by_token(backend, predicted, features[answer], tokens[answer])
            found.nats[index], found.right[index] = figures["loss"].sum(), figures["accuracy"].all()
            yield (index + 1) / len(questions)
    return found


def evaluate(
    backend: Backend, arrays: Arrays, context: int, released: Answers | None = None
) -> Generator[float, None, Scores]:
    """Return the scores by prompt. A model that was trained here has all its questions counted."""
    own = released if released and released.is_own else (yield from ask(backend, arrays, context))
    prompt_of, _, _, depths, is_chain = arrays["questions"].T
    of_prompt = [prompt_of == number for number in range(len(arrays["prompts"]))]
    counted = released.right if released else np.ones_like(own.right)
    keys, chains = counted & (is_chain == 0), counted & (is_chain == 1)

    def share(metric: str, among: NDArray[np.bool_]) -> Score | None:
        return mean_of(metric, [own.right[among & each] for each in of_prompt], True)

    scores = Scores(float(own.nats.sum()), int(own.right.sum()), len(own.right))
    scores.by_item = numbered(
        [
            share("retrieval", counted),
            share("retrieval_keys", keys),
            share("retrieval_chains", chains),
            Score(0, "retrieval_questions", int(counted.sum()), True),
            share("accuracy", np.ones_like(counted)),
            mean_of("loss", [own.nats[each] for each in of_prompt], False),
        ]
    )
    for low in range(0, 100, DEPTH_BIN):
        if len(hits := own.right[keys & (low <= depths) & (depths < low + DEPTH_BIN)]):
            scores.breakdowns.append(
                Breakdown(
                    "retrieval_by_depth", low, low + DEPTH_BIN - 1, float(hits.mean()), len(hits)
                )
            )
    return scores
