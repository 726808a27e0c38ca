"""Hides keys and chains of variables in real text, and asks for each (Hsieh and others, 2024).

A prompt ends before any question, so that one cache of it can answer them all.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product, takewhile
from operator import eq
from string import ascii_uppercase

import numpy as np

from workers.data.arrays import Draft, Facts
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import Request, Source
from workers.errors import InputError
from workers.spec.base import digest
from workers.spec.data import RetrievalData
from workers.spec.retrieval import RetrievalTest

INTRODUCTION = "Remember the pass keys and variables in this text.\n"
MARK = "\ue000"  # a character that no chat template writes
# Names that share a word, such as "red fox" and "red owl", confuse a small model.
NOUNS = """
apple bridge candle desert engine forest garden hammer island jacket kitchen ladder mirror needle
ocean pencil rabbit saddle tiger violin window castle dragon lemon anchor basket bottle button
camera carpet cherry circus cloud coffee cookie copper cotton crown diamond doctor dolphin donkey
eagle elephant farmer feather finger flower fountain giant glove guitar harbor helmet honey horse
hotel jungle kettle knife lantern library lion lizard magnet market meadow monkey moon mountain
museum mushroom onion orange oven palace paper parrot peach pepper piano pillow pirate planet
pocket potato pumpkin puzzle queen radio rainbow river robot rocket sailor salmon school shadow
sheep shovel snake soldier spider spoon statue storm sugar table temple tent ticket tomato tower
tractor train trumpet tunnel turtle umbrella valley village volcano wagon wallet whale wheel wolf
zebra
"""
NAMES = NOUNS.split()
VARIABLES = ["".join(letters) for letters in product(ascii_uppercase, repeat=3)]


@dataclass(frozen=True)
class _Question:
    text: str
    reply: str
    """The start of the answer, which the model continues with the number."""
    number: int
    depth: float
    """Where the number lies, as a share of the text."""
    is_chain: bool = False


def _invent(
    test: RetrievalTest, random: np.random.Generator
) -> tuple[list[tuple[float, str]], list[_Question]]:
    """Return the lines to hide in one prompt, in order and with their depths, and its questions."""
    keys, lines, questions = test.keys + test.distractors, [], []
    numbers = (10_000 + random.choice(90_000, keys + test.chains, replace=False)).tolist()
    for index, name in enumerate(random.choice(NAMES, keys, replace=False)):
        is_asked, reply = index < test.keys, f"The pass key for the {name} is"
        depth = (index + random.random()) / test.keys if is_asked else random.random()
        lines.append((depth, f"\n{reply} {numbers[index]}.\n"))
        if is_asked:
            asking = f"What is the pass key for the {name}?"
            questions.append(_Question(asking, reply, numbers[index], depth))
    chains = random.choice(VARIABLES, (test.chains, test.hops + 1), replace=False)
    for number, chain in zip(numbers[keys:], chains, strict=True):
        depths, last = sorted(random.random(len(chain))), f"VAR {chain[-1]}"
        steps = pairwise([str(number), *(f"VAR {name}" for name in chain)])
        lines += zip(depths, (f"\n{name} = {value}\n" for value, name in steps), strict=True)
        asking, reply = f"Which number is {last} equal to?", f"{last} is equal to the number"
        questions.append(_Question(asking, reply, number, depths[0], is_chain=True))
    return sorted(lines), questions


def _frame(tokenizer: ModelTokenizer) -> tuple[list[int], str]:
    """Return the tokens before the hidden lines, and the text between a question and its reply."""
    if tokenizer.chat is None:
        return tokenizer.encode(INTRODUCTION), " "
    turns = [{"role": role, "content": MARK} for role in ("user", "assistant")]
    parts = tokenizer.chat.render(turns, enable_thinking=False).split(MARK)
    if len(parts) != 3:
        raise InputError(
            "retrieval: the model's chat template does not write a question and its answer once "
            "each; use `pass_key` in place of this test"
        )
    return tokenizer.encode(parts[0] + INTRODUCTION, add_special_tokens=False), parts[1]


def _write(test: RetrievalTest, text: Source, tokenizer: ModelTokenizer, draft: Draft) -> Facts:
    assert text.arrays
    encode = partial(tokenizer.encode, add_special_tokens=False)
    # Decoding drops the special tokens, which would end the user's turn or the document.
    filler = encode(tokenizer.decode(text.arrays["test"][: test.prompts * test.context].tolist()))
    opening, between = _frame(tokenizer)
    for prompt in range(test.prompts):
        lines, questions = _invent(test, np.random.default_rng([test.context, prompt]))
        hidden, longest = [encode(line) for _, line in lines], 0
        for each in questions:
            asked = f"\n\n{each.text}{between}{each.reply}"
            whole = encode(f"{asked} {each.number}")
            # The reply's last token may merge with the number, and is then part of the answer.
            given = sum(takewhile(bool, map(eq, encode(asked), whole)))
            row = [prompt, len(whole), len(whole) - given, int(100 * each.depth), each.is_chain]
            draft.append("questions", [row], np.int32)
            draft.append("question_tokens", whole, np.int32)
            longest = max(longest, len(whole) - 1)  # the last token is only a target
        needed = len(opening) + sum(map(len, hidden)) + longest
        if needed > test.context:
            raise InputError(
                f"retrieval: a context of {test.context:,} cannot hold the hidden lines and a "
                f"question, which take {needed:,} tokens; raise it, or lower keys, distractors "
                "or chains"
            )
        room = test.context - needed
        around = np.take(filler, prompt * room + np.arange(room), mode="wrap")
        first, *rest = np.split(around, [round(depth * room) for depth, _ in lines])
        parts = [opening, first, *(x for pair in zip(hidden, rest, strict=True) for x in pair)]
        draft.append("prompt_tokens", tokens := np.concatenate(parts), np.int32)
        draft.append("prompts", [len(tokens)], np.int32)
    return {"fingerprint": digest(*draft.hashes(*sorted(draft.layouts)))}


def retrieval_source(test: RetrievalTest, text: Source | None, request: Request) -> Source:
    """Prepare the prompts and their questions.

    `prompts` has each prompt's length. `questions` has each question's prompt, its length with its
    answer, its answer's length, the answer's depth in per cent, and whether it is about a chain.
    """
    if text is None:
        raise InputError(
            "retrieval: it hides its keys in the task's test text; add `test` to the task"
        )
    if not (text.arrays and request.tokenizer):
        return Source(RetrievalData(fingerprint=""), unknown="content")
    words = NAMES, _frame(request.tokenizer)
    key = digest("retrieval", text.arrays.key, test, request.tokenizer, *words)
    arrays = request.prepare(key, partial(_write, test, text, request.tokenizer), costly=False)
    return Source(RetrievalData(fingerprint=arrays.facts["fingerprint"]), arrays)
