"""Prepares the test sets of a language task that are no split of its training data."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median_low

import numpy as np

from orchestrator.resolution.entries import TestSet
from workers.data.corpus import language_source, scored_text_source
from workers.data.downstream import downstream_source
from workers.data.pass_key import pass_key_source
from workers.data.retrieval import retrieval_source
from workers.data.source import Request, Source
from workers.errors import InputError, located
from workers.spec.base import digest
from workers.spec.data import DownstreamData, LanguageData
from workers.spec.retrieval import RetrievalTest
from workers.spec.settings import AnyTest, DownstreamTest, LanguageSettings, PassKeyTest
from workers.spec.shape import Shape
from workers.tasks.language import LanguageTask

Warn = Callable[..., None]
"""Takes any number of warnings."""
UNKNOWN_TEXT = Source(LanguageData(tokenizer="", vocab=1, fingerprint=""), unknown="content")


def longest_context(data: object, context: int) -> int:
    """Return the longest context at which the data is scored."""
    return max((context, *data.long_contexts)) if isinstance(data, LanguageData) else context


def require_positions(shape: Shape, context: int) -> None:
    """Refuse a context for which the model has no positions."""
    rows = shape.table_rows or shape.context
    if shape.position_code == "learned" and context > rows:
        raise InputError(
            f"context: {context:,} is beyond the model's own, and it has learned positions for "
            f"only {rows:,} tokens; lower it"
        )


def _named_source(
    task: LanguageSettings, test: AnyTest, text: Source | None, request: Request
) -> Source:
    if isinstance(test, PassKeyTest):
        return pass_key_source(test, text, request)
    if isinstance(test, RetrievalTest):
        return retrieval_source(test, text, request)
    if isinstance(test, DownstreamTest):
        unknown = Source(DownstreamData(fingerprint=""), unknown="content")
        return downstream_source(test, request) if request.tokenizer else unknown
    return scored_text_source(task, request, test) if request.tokenizer else UNKNOWN_TEXT


def named_tests(
    task: LanguageSettings, text: Source | None, shape: Shape, request: Request, warn: Warn
) -> tuple[TestSet, ...]:
    """Return the task's `tests`. `text` has its own test split. The request has the tokenizer."""
    found = []
    for name, test in (task.tests or {}).items():
        with located(f"tests.{name}"):
            require_positions(shape, context := test.context or shape.context)
            source = _named_source(task, test, text, request)
        warn(*(f"tests.{name}: {note}" for note in source.notes))
        found.append(TestSet(name, source, context))
    return tuple(found)


def _conversation_notes(task: LanguageTask, lengths: list[int]) -> Iterator[str]:
    whole = np.diff(task.arrays["test_ends"], prepend=0)
    of_all = f"of its {len(whole):,} conversations"
    if cut := (whole > task.context + 1).sum():
        yield f"{of_all}, {cut:,} exceed context {task.context:,}, and only their start is scored"
    if unscored := len(whole) - len(lengths):
        yield f"{of_all}, {unscored:,} have no token to score within the context, and are left out"
    if 2 * (middle := median_low(lengths)) <= max(lengths):
        yield f"{of_all}, half have at most {middle:,} tokens, which a short cache may hold whole"


def at_own_length(test: TestSet, warn: Warn) -> TestSet:
    """Lower a released model's contexts to what the text fills, and say so.

    Otherwise a cache that drops nothing of a short text would seem to save memory for free.
    """
    data, arrays = test.source.data, test.source.arrays
    if not (isinstance(data, LanguageData) and arrays):
        return test
    key, asked = f"tests.{test.name}" if test.name else "test", longest_context(data, test.context)
    task = LanguageTask(data.replace(windows=None), arrays, test.context, 0)
    if not (lengths := task.window_lengths("test", test.context)):
        raise InputError(
            f"{key}: it has nothing to score in the first {test.context:,} tokens of any "
            "conversation; raise the context, or add the assistant's messages"
        )
    if data.windows and not lengths[slice(*data.windows)]:
        raise InputError(
            f"windows: {list(data.windows)} has none of the test text's {len(lengths):,} windows; "
            "give the first, counted from 0, and the one after the last"
        )
    # Conversations differ in length, so only those that are scored count.
    scored = slice(*data.windows) if data.windows and "test_ends" in arrays else slice(None)
    if task.window_lengths("test", max(lengths[scored]))[scored] != lengths[scored]:
        scored = slice(scored.stop)  # An earlier one would have nothing to score, and drop out.
    longest = max(task.window_lengths("test", asked)[scored])
    if longest < asked:
        warn(
            f"{key}: the text fills only {longest:,} tokens of context {asked:,}, so it is scored "
            "at that length, and so is the size of its cache"
        )
    if "test_ends" in arrays:
        warn(*(f"{key}: {note}" for note in _conversation_notes(task, lengths)))
    context = max(lengths[scored])
    further = sorted({min(n, longest) for n in data.long_contexts} - {context})
    source = replace(test.source, data=data.replace(long_contexts=tuple(further)))
    return TestSet(test.name, source, context)


def released_test_source(task: LanguageSettings, request: Request) -> Source | None:
    """Return a released model's test text: `test`, or else the corpus's test split."""
    if not (task.test or task.corpus):
        return None
    if request.tokenizer is None:
        return UNKNOWN_TEXT
    text = (
        scored_text_source(task, request)
        if task.test
        else language_source(task, replace(request, tokens=1))
    )
    if not (task.windows and isinstance(data := text.data, LanguageData)):
        return text
    fingerprint = digest(data.fingerprint, task.windows)
    return replace(text, data=data.replace(windows=task.windows, fingerprint=fingerprint))
