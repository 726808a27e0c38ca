"""Prepares a task of `lm-eval`, so that a worker needs neither the network nor the user's files.

The driver loads the task once, and records each data set that `lm-eval` opens. The entry in the
data cache holds those and the task's own files. A worker loads the task again from there.
"""

import io
import json
import logging
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stderr
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from workers.data import model_tokenizer
from workers.data.arrays import Arrays, Draft, Facts, Prepared
from workers.data.downstream_files import TaskFiles, task_files
from workers.data.files import content_key
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import NotHereError, Request, Source
from workers.errors import InputError, require_extra, suggest
from workers.spec.base import digest
from workers.spec.data import DownstreamData
from workers.spec.settings import DownstreamTest

EXTRA = "eval"
PYTHON_SEED, OTHER_SEED = 0, 1234  # lm-eval's own defaults, so that it picks the same examples
SCORING_KEYS = ("output_type", "metric_list", "filter_list", "process_results", "repeats")

Loaded = dict[str, Any]
"""What `TaskManager.load` returns: "tasks" and "groups", each by name."""


def _load(name: str, shots: int | None, own_file: bool, load_dataset: Callable[..., Any]) -> Loaded:
    from lm_eval.tasks import TaskManager

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    # Indexing lm-eval's own tasks takes seconds. Of a user's files, only a group can name them.
    manager = TaskManager(include_defaults=not own_file or "group" in Path(name).read_text("utf-8"))
    if not own_file and name not in manager.all_tasks:
        near = suggest(name, manager.all_tasks)
        way_out = near if near.endswith("?") else "name one of its tasks, or a task's YAML file"
        raise InputError(f'lm-eval has no task "{name}"; {way_out}')
    with patch("datasets.load_dataset", load_dataset):
        loaded: Loaded = dict(manager.load([name]))
    for task in loaded["tasks"].values():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise InputError(f"{task.task_name} needs images, or runs a model's code; drop it")
        own = task.get_config("num_fewshot")  # as in lm-eval, a task's own 0 cannot be overridden
        task.set_config("num_fewshot", own or 0 if shots is None or own == 0 else shots)
    return loaded


def seed_examples(loaded: Loaded) -> None:
    """Reset the choice of few-shot examples, so that the next requests equal the last ones."""
    random.seed(PYTHON_SEED)
    np.random.seed(OTHER_SEED)
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(OTHER_SEED)


def build_requests(loaded: Loaded, limit: int | None) -> list[Any]:
    """Return what `lm-eval` will ask of a model, in its order."""
    seed_examples(loaded)
    with redirect_stderr(io.StringIO()):  # lm-eval draws progress bars of its own
        for task in loaded["tasks"].values():
            task.build_all_requests(limit=limit, rank=0, world_size=1)
    instances = (each for task in loaded["tasks"].values() for each in task.instances)
    return [each for each in instances for _ in range(each.repeats)]


def _questions_hash(loaded: Loaded, requests: list[Any], files: TaskFiles | None) -> str:
    questions = [(each.request_type, each.args, each.doc) for each in requests]
    scoring = {
        name: (task.VERSION, [task.dump_config().get(key) for key in SCORING_KEYS])
        for name, task in loaded["tasks"].items()
    }
    groups = {name: group.aggregate_metric_list for name, group in loaded["groups"].items()}
    code = content_key([file for file in files.code if file.suffix == ".py"]) if files else None
    text = json.dumps([questions, scoring, groups, code], default=_without_address, sort_keys=True)
    return digest(text)


def _special_stops(generations: list[Any], tokenizer: ModelTokenizer) -> list[str]:
    """Return the stop sequences that only a text with its special tokens spelled out can match."""
    from lm_eval.models.utils import normalize_gen_kwargs

    stops = {stop for each in generations for stop in normalize_gen_kwargs(each.args[1])["until"]}
    special = tokenizer.special_texts()
    return sorted(stop for stop in stops if stop and any(s in stop or stop in s for s in special))


def _changed_tokens(requests: list[Any], tokenizer: ModelTokenizer) -> list[str]:
    """Return a hash of the requests' tokens, if they are not what tokenizer.json alone gives."""
    alone = Tokenizer.from_str(tokenizer.as_published.description)
    alone.no_truncation()
    alone.no_padding()
    texts = sorted({text for each in requests for text in each.args if isinstance(text, str)})
    ours = list(map(tokenizer.encode, texts))
    return [] if ours == [each.ids for each in alone.encode_batch_fast(texts)] else [digest(ours)]


def _tokenizer_identity(requests: list[Any], tokenizer: ModelTokenizer) -> list[object]:
    """Return the tokenizer as it enters the fingerprint.

    The stops of generation_config.json and of special tokens count only where a task generates
    text, so that other tasks keep their stored results.
    """
    named = tokenizer.as_published
    changed = _changed_tokens(requests, tokenizer) if tokenizer.special_tokens else []
    if generations := [each for each in requests if each.request_type == "generate_until"]:
        return [named, *_special_stops(generations, tokenizer), *changed]
    stops = tuple(stop for stop in tokenizer.stops if stop not in tokenizer.generation_stops)
    return [named.replace(stops=stops), *changed]


def _without_address(value: object) -> object:
    """Describe what JSON cannot hold. A function's `repr` would differ in each process."""
    return getattr(value, "__name__", None) or getattr(value, "__dict__", None) or str(value)


def _write(test: DownstreamTest, files: TaskFiles | None, request: Request, draft: Draft) -> Facts:
    datasets, calls = require_extra("datasets", EXTRA), list[Any]()
    load_dataset = datasets.load_dataset

    def record(*arguments: Any, **options: Any) -> Any:
        found = load_dataset(*arguments, **options)
        splits = found if isinstance(found, dict) else {"": found}
        for number, split in enumerate(splits.values()):
            table, sink = split.flatten_indices().data.table, pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            draft.append(
                f"data-{len(calls)}-{number}", np.frombuffer(sink.getvalue(), np.uint8), np.uint8
            )
        calls.append(list(map(str, splits)))
        return found

    name = str(files.code[0]) if files else test.lm_eval
    try:
        with chdir(request.path(test.folder)), redirect_stderr(io.StringIO()):
            loaded = _load(name, test.shots, bool(files), record)
            requests = build_requests(loaded, test.limit)
    except InputError:
        raise
    except Exception as error:  # lm-eval and datasets raise nothing narrower
        reason = next(filter(None, str(error).splitlines()), "")
        raise InputError(
            f"lm-eval cannot load {test.lm_eval} ({type(error).__name__}: {reason:.300}); "
            "check the task, its data and the network"
        ) from None
    names = files.code_names() if files else []
    for number, file in enumerate(files.code if files else ()):
        draft.add_file(f"code-{number}", file)
    assert request.tokenizer
    draft.add_text(model_tokenizer.ARRAY, request.tokenizer.model_dump_json())
    return {
        "task": {"name": test.lm_eval, "files": names, "shots": test.shots, "limit": test.limit},
        "splits": calls,
        "fingerprint": digest(
            _questions_hash(loaded, requests, files),
            *_tokenizer_identity(requests, request.tokenizer),
        ),
    }


def downstream_source(test: DownstreamTest, request: Request) -> Source:
    """Prepare a task for the model whose tokenizer the request holds."""
    require_extra("lm_eval", EXTRA)
    files = task_files(test, request) if test.is_file else None
    content = content_key([*files.code, *files.data]) if files else test.lm_eval
    options = test.shots, test.limit, metadata.version("lm_eval"), request.tokenizer
    write = partial(_write, test, files, request)
    try:
        arrays = request.prepare(
            digest(EXTRA, content, *options), write, not (files and files.data)
        )
    except NotHereError:
        return Source(DownstreamData(fingerprint=""), unknown="content")
    return Source(DownstreamData(fingerprint=arrays.facts["fingerprint"]), arrays)


@contextmanager
def prepared_task(arrays: Arrays) -> Iterator[tuple[Loaded, int | None]]:
    """Load a prepared task, and yield it with its limit of questions."""
    assert isinstance(arrays, Prepared)
    datasets, task = require_extra("datasets", EXTRA), arrays.facts["task"]
    calls = enumerate(arrays.facts["splits"])

    def replay(*_arguments: Any, **_options: Any) -> Any:
        call, names = next(calls)
        splits = {
            name: datasets.Dataset.from_buffer(pa.py_buffer(arrays[f"data-{call}-{number}"]))
            for number, name in enumerate(names)
        }
        return splits[""] if "" in splits else datasets.DatasetDict(splits)

    with tempfile.TemporaryDirectory() as scratch:
        for number, name in enumerate(task["files"]):
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(arrays[f"code-{number}"].tobytes())
        name = str(Path(scratch, task["files"][0])) if task["files"] else task["name"]
        yield _load(name, task["shots"], bool(task["files"]), replay), task["limit"]
