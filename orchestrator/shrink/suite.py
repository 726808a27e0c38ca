"""Writes the suite of `shrink`, which has a task and a scale for each stage of its search."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, cast

from orchestrator.resolution.released_model import open_config
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.shrink.candidates import (
    BALANCING,
    CONVERSION,
    FITTING,
    TITLES,
    Candidate,
    Variant,
    offered_variants,
)
from orchestrator.shrink.contest import DECIDE, REPORT, SCREEN
from orchestrator.suite.loading import SuiteFile
from orchestrator.suite.question import Question
from orchestrator.suite.settings import ReleasedScale, Suite
from workers.conversion.targets import released_variant
from workers.data.files import find_files
from workers.data.paths import expand_home
from workers.data.source import Request
from workers.errors import InputError, located
from workers.spec.data import LanguageData
from workers.spec.model import ModelSpec
from workers.spec.variants import RELEASED, Catalogue
from workers.tasks.language import LanguageTask

USUAL_CONTEXT = 1024
CONTEXTS = {SCREEN: 1, DECIDE: 2, REPORT: 4}  # each stage's tokens, in contexts
BYTES_A_TOKEN = 16  # generous, since only the start of a long conversation is scored
CALIBRATION_TOKENS = 4096
# The first that the context holds is used.
RETRIEVALS = {"prompts": 3}, {"prompts": 3, "keys": 3, "distractors": 1, "chains": 0}

Note = Callable[[str], None]
Runs = Sequence[tuple[str, Candidate]]
"""The stage and the candidate of each run."""


def _seen_from(folder: Path, name: str) -> str:
    """Return a path as a suite in `folder` must write it."""
    path = expand_home(name)
    return name if path.is_absolute() else os.path.relpath(path.absolute(), folder.resolve())


def divide_windows(lengths: Sequence[int], context: int) -> dict[str, list[int]]:
    """Give each stage a range of windows. A short text has no second stage."""
    ends, tokens = [0], 0
    for end, length in enumerate(lengths, 1):  # short conversations are joined to fill a context
        if (tokens := tokens + length) >= context or end == len(lengths):
            ends, tokens = [*ends, end], 0
    if len(ends) < 3:  # they fill only one context
        ends = list(range(len(lengths) + 1))
    if (count := min(len(ends) - 1, sum(CONTEXTS.values()))) < 2:
        raise InputError(
            "--text: its held-out part has one window, but one must choose a setting and another "
            "confirm it; add text, lower --context, or put a short conversation first"
        )
    screened = CONTEXTS[SCREEN]
    decided = screened + min(CONTEXTS[DECIDE], max(0, count - screened - 2))
    cuts = pairwise(ends[n] for n in (0, screened, decided, count))
    return {stage: [a, b] for stage, (a, b) in zip(CONTEXTS, cuts, strict=True) if a < b}


@dataclass(frozen=True)
class ShrinkSuite:
    path: Path
    question: Question
    released: ModelSpec
    scale: Mapping[str, Any]
    task: Mapping[str, Any]
    """The keys that all scales share, and those that all tasks share."""
    windows: Mapping[str, list[int]] = field(default_factory=dict)
    tests: Mapping[str, Any] | None = None
    calibrates: bool = True

    @classmethod
    def open(
        cls,
        model: str,
        task: Mapping[str, Any],
        context: int | None,
        question: Question,
        path: Path,
    ) -> Self:
        """Read the model's config. `task` has the `corpus`, and how it is read."""
        asked = {"model": model, "context": USUAL_CONTEXT if context is None else context}
        longest, text = ReleasedScale.parse(asked).context, task["corpus"]
        with located(model):
            opened = open_config(model, longest, Request())
        context = longest if context else min(longest, opened.config.own_context)
        question = question.replace(adapter=bool(opened.checkpoint.adapter))
        if not text.startswith(("hf:", "builtin:")):
            with located("--text"):
                first = find_files(text, Path())[0]
            if first.suffix.lower() in (".txt", ".md", ""):
                question = question.replace(text=str(first.absolute()))
            text = _seen_from(path.parent, text)
        if expand_home(model).is_dir():
            model = _seen_from(path.parent, model)
        holdout = {"fraction": 0.3, "max_bytes": sum(CONTEXTS.values()) * BYTES_A_TOKEN * context}
        return cls(
            path,
            question,
            opened.config.model.reshaped(context=context),
            {"model": model, "context": context, "calibration_tokens": CALIBRATION_TOKENS},
            {**task, "corpus": text, "holdout": holdout},
        )

    @cached_property
    def offers(self) -> dict[Candidate, Variant]:
        """Every candidate of the engines that are asked about, as a suite writes it."""
        released, found = self.released, {}
        for engine in [self.question.engine] if self.question.engine else TITLES:
            for variant in offered_variants(released, engine):
                try:
                    model = released_variant(Catalogue().design(variant), released).model
                except InputError:  # such as two formats for a latent, or too small a budget
                    continue
                candidate = Candidate(variant["name"], model, released, released.shape.context)
                needs_calibration = candidate.needs & {BALANCING, CONVERSION, FITTING}
                if candidate.engine == engine and (self.calibrates or not needs_calibration):
                    found[candidate] = variant
        return found

    def _test_text(self, tests: Mapping[str, Any] | None, note: Note) -> LanguageTask:
        task = {**self.task, "tests": tests}
        keys = {"variants": [RELEASED], "scales": {"model": self.scale}, "tasks": {REPORT: task}}
        file = SuiteFile(self.path, Suite.parse({"name": self.path.stem, **keys}))
        test = resolve_entries(file, announce=note).entries[0].setting.tests[0]
        assert test.source.arrays
        data = cast(LanguageData, test.source.data)
        return LanguageTask(data, test.source.arrays, test.context, 0)

    def with_text(self, note: Note) -> Self:
        """Prepare the text, to divide its windows and to find a test of retrieval that fits."""
        context, text, fitting = self.scale["context"], self._test_text(None, note), None
        for sizes in RETRIEVALS:
            with suppress(InputError):
                self._test_text(tests := {"retrieval": {"retrieval": context, **sizes}}, note)
                fitting = tests
                break
        windows = divide_windows(text.window_lengths("test", text.context), context)
        # Of a stream from the hub, only the held-out part has been read so far.
        calibrates = self.task["corpus"].startswith("hf:") or len(text.arrays["train"]) > context
        if not calibrates:
            note("warning: the text is too short to balance or convert weights, or to fit a format")
        return replace(self, windows=windows, tests=fitting, calibrates=calibrates)

    def keys(self, runs: Runs) -> dict[str, Any]:
        """Return the suite that makes these runs, and those of the released model beside them."""
        scales: dict[str, dict[str, Any]] = {}
        for stage, each in sorted(runs, key=lambda run: run[0] != REPORT):
            name = "model" if stage == REPORT else stage
            keys: dict[str, Any] = {"tasks": [stage]}
            # Our kernels say nothing about the speed of a format in an engine, so none is timed.
            if stage == REPORT and CONVERSION in each.needs:
                timing = {"contexts": [each.context], "turns": 3, "max_turns": 6, "prefill": False}
                name, keys = "converted", keys | {"decode": timing}
            scale = scales.setdefault(name, {**self.scale, **keys, "variants": [RELEASED]})
            scale["variants"].append(each.name)
        scales = scales or {SCREEN: {**self.scale, "tasks": [SCREEN]}}
        tasks = {
            stage: {**self.task, "windows": self.windows[stage]}
            | ({"tests": self.tests} if stage == REPORT and self.tests else {})
            for scale in scales.values()
            for stage in scale["tasks"]
        }
        variants = [RELEASED, *(self.offers[each] for each in dict.fromkeys(e for _, e in runs))]
        if SCREEN in scales and {each for _, each in runs} == {e for s, e in runs if s == SCREEN}:
            scales[SCREEN].pop("variants", None)  # so it screens what the user adds too
        keys = {"name": self.path.stem, "variants": variants, "scales": scales, "tasks": tasks}
        return keys | {"train": None}
