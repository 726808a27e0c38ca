"""Writes the suite file of `shrink`, unless an earlier call has left it for the user."""

import os
from collections.abc import Callable
from pathlib import Path

from orchestrator.resolution.released_model import open_config
from orchestrator.shrink.candidates import read_budget, shrink_suite
from orchestrator.suite.loading import SuiteFile, load_suite
from orchestrator.suite.settings import ReleasedScale, Suite
from orchestrator.suite.writing import suite_text
from workers.data.files import find_files
from workers.data.paths import expand_home
from workers.data.source import Request
from workers.errors import InputError, located

USUAL_CONTEXT = 1024
HEADER = """# Written by `qkvbench shrink`. Edit it, and run it with `qkvbench run`.
# For narrower intervals, raise max_bytes. To recover the conversions, write train: {tokens: 2e5}.
"""


def _seen_from(folder: Path, name: str) -> str:
    """Return a path as a suite in `folder` must write it. Other names stay as they are."""
    path = expand_home(name)
    return name if path.is_absolute() else os.path.relpath(path.absolute(), folder.resolve())


def write_shrink_suite(
    model: str, text: str, budget: str, context: int | None, path: Path, note: Callable[[str], None]
) -> SuiteFile:
    path = expand_home(path)
    scale = ReleasedScale.parse(
        {"model": model, "context": USUAL_CONTEXT if context is None else context}
    )
    with located(model):
        config = open_config(model, scale.context, Request()).config
    spec = (
        config.model
        if context
        else config.model.reshaped(context=min(USUAL_CONTEXT, config.own_context))
    )
    if not text.startswith(("hf:", "builtin:")):
        with located("--text"):
            find_files(text, Path())
        text = _seen_from(path.parent, text)
    location = _seen_from(path.parent, model) if expand_home(model).is_dir() else model
    keys = shrink_suite(path.stem, location, text, spec, read_budget(budget, spec))
    Suite.parse(keys)
    content = HEADER + suite_text(keys)
    try:
        if not path.exists():
            path.write_text(content, "utf-8")
            note(f"Wrote {path}, with {len(keys['variants']) - 1} candidates.")
        elif path.read_bytes() != content.encode():
            raise InputError(
                f"{path} exists, and holds another suite; run that with `qkvbench run`, delete it, "
                "or name another file with --output"
            )
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; name another file with --output") from None
    return load_suite(path)
