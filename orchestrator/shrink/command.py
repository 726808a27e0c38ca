"""`shrink`, for the command line and for Python: it makes a suite, runs it, and answers.

The suite's file is written only once there are results. So a call that is refused or cut short,
at whatever point, leaves nothing in the way of the next one.
"""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.driver.options import Options
from orchestrator.driver.outcome import Outcome
from orchestrator.resolution.released_model import open_config
from orchestrator.shrink.answer import shrinking_answer
from orchestrator.shrink.candidates import candidates, read_budget
from orchestrator.store.reader import Reader
from orchestrator.suite.loading import SuiteFile
from orchestrator.suite.settings import ReleasedScale, Suite
from orchestrator.suite.writing import suite_text
from workers.data.files import find_files
from workers.data.paths import expand_home
from workers.data.source import Request
from workers.errors import InputError, located

USUAL_CONTEXT = 1024
TEST_WINDOWS, BYTES_A_TOKEN = 6, 4
CALIBRATION_TOKENS = 8192
HEADER = """# Written by `qkvbench shrink`. Edit it, and run it with `qkvbench run`.
# For narrower intervals, raise max_bytes. To recover the conversions, write train: {tokens: 2e5}.
"""


def _seen_from(folder: Path, name: str) -> str:
    """Return a path as a suite in `folder` must write it."""
    path = expand_home(name)
    return name if path.is_absolute() else os.path.relpath(path.absolute(), folder.resolve())


def _suite_keys(
    model: str, text: str, budget: str, context: int | None, path: Path
) -> dict[str, Any]:
    """Return the suite's keys. The end of the text is scored, and the rest calibrates."""
    asked = {"model": model, "context": USUAL_CONTEXT if context is None else context}
    longest = ReleasedScale.parse(asked).context
    with located(model):
        config = open_config(model, longest, Request()).config
    context = longest if context else min(longest, config.own_context)
    spec = config.model.reshaped(context=context)
    if not text.startswith(("hf:", "builtin:")):
        with located("--text"):
            find_files(text, Path())
        text = _seen_from(path.parent, text)
    if expand_home(model).is_dir():
        model = _seen_from(path.parent, model)
    scale = {"model": model, "context": context, "calibration_tokens": CALIBRATION_TOKENS}
    holdout = {"fraction": 0.25, "max_bytes": TEST_WINDOWS * BYTES_A_TOKEN * context}
    tests = {"pass-key": {"pass_key": [context], "depths": 5, "trials": 1}}
    return {
        "name": path.stem,
        "variants": candidates(spec, read_budget(budget, spec)),
        "scales": {"model": scale},
        "tasks": {"text": {"corpus": text, "holdout": holdout, "tests": tests}},
        "train": None,
        "decode": {"contexts": [context], "turns": 3, "max_turns": 6, "prefill": False},
    }


def _require_free(path: Path, content: str) -> None:
    try:
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        elif path.read_text("utf-8", "replace") != content:
            raise InputError(
                f"{path} exists, and holds another suite; run that with `qkvbench run`, delete it, "
                "or name another file with --output"
            )
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; name another file with --output") from None


def run_shrink(
    model: str,
    text: str,
    budget: str,
    context: int | None,
    output: Path,
    options: Options,
    run: Callable[[SuiteFile, Options], Outcome],
    note: Callable[[str], None],
) -> tuple[Outcome, list[str]]:
    """Return what `run` did with the candidates' suite, and the sentences of the answer."""
    path = expand_home(output)
    keys = _suite_keys(model, text, budget, context, path)
    file, content = SuiteFile(path, Suite.parse(keys)), HEADER + suite_text(keys)
    _require_free(path, content)
    note(f"Trying {len(keys['variants']) - 1} candidates.")
    outcome = run(file, replace(options, retry_failed=True))
    answer = shrinking_answer(Reader(options.db, outcome.plan_id), file.suite.name, budget)
    if not (outcome.halted or outcome.has_no_figures or path.exists()):
        try:
            path.write_text(content, "utf-8")
            note(f"Wrote the suite to {path}.")
        except OSError as error:
            note(f"warning: the suite was not written to {path}: {error.strerror}")
    return outcome, answer
