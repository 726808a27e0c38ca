"""Prepares the test sets of a language task that are no split of its training data."""

from collections.abc import Callable
from dataclasses import replace

from orchestrator.resolution.entries import TestSet
from workers.data.corpus import language_source, scored_text_source
from workers.data.downstream import downstream_source
from workers.data.pass_key import pass_key_source
from workers.data.source import Request, Source
from workers.errors import InputError, located
from workers.spec.data import DownstreamData, LanguageData
from workers.spec.settings import AnyTest, DownstreamTest, LanguageSettings, PassKeyTest
from workers.spec.shape import Shape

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


def released_test_source(task: LanguageSettings, request: Request) -> Source | None:
    """Return a released model's test text: `test`, or else the corpus's test split."""
    if not (task.test or task.corpus):
        return None
    if request.tokenizer is None:
        return UNKNOWN_TEXT
    if task.test:
        return scored_text_source(task, request)
    return language_source(task, replace(request, tokens=1))
