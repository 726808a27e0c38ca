"""Writes the command that repeats a stored run, and compares the new result with the old.

The command writes a suite for that one run. Its `repeats` key lets `qkvbench run` notice that the
data, a plug-in or the numerics have changed, which the dashboard cannot see.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.store.details import JobRecord
from orchestrator.store.reader import Run
from orchestrator.suite.settings import Suite, split_task_label
from orchestrator.suite.stored_run import StoredRun
from orchestrator.suite.writing import suite_text
from workers.spec.base import digest
from workers.spec.events import Finished, Score, Status
from workers.spec.variants import variant_name

Keys = Mapping[str, Any]


def data_fingerprint(spec: Keys) -> str | None:
    """Return the hash of a training job's data. `spec` is the job as JSON data."""
    fingerprint: str | None = spec.get("data", {}).get("fingerprint")
    return fingerprint


def _plugin_sources(value: object) -> list[str]:
    """Return the source of every plug-in, at any depth of a spec's JSON data."""
    if isinstance(value, Mapping):
        if value.get("kind") == "plugin":
            return [value["source"], *(text for _, text in value.get("modules", ()))]
        value = list(value.values())
    parts = value if isinstance(value, list | tuple) else ()
    return [source for part in parts for source in _plugin_sources(part)]


def plugins_fingerprint(spec: Keys) -> str | None:
    """Return a hash of the plug-ins in a training job's model, or None if it has none."""
    sources = _plugin_sources(spec.get("model", {}))
    return digest(sources) if sources else None


def _in_words(status: Status, loss: float | None, scores: Sequence[Score]) -> str | None:
    """Return a result with all of its digits, so that equal words mean equal bits."""
    figures = {each.metric: each.value for each in scores}
    name, value = "loss", figures.get("loss", loss)
    if value is None and scores:
        name, value = scores[0].metric, scores[0].value
    return {"done": f"test {name} {value!r}", "diverged": "diverged"}.get(status)


def stored_result(run: Run) -> str | None:
    return _in_words(run.status, run.loss, run.scores)


def new_result(outcome: Finished) -> str | None:
    loss = outcome.result.loss if outcome.result else None
    return _in_words(outcome.status, loss, outcome.details.run_scores if outcome.details else ())


def _stored_run(run: Run, record: JobRecord) -> StoredRun:
    torch = (record.provenance or {}).get("versions", {}).get("torch")
    return StoredRun(
        run=run.run_id,
        data=data_fingerprint(record.spec),
        plugins=plugins_fingerprint(record.spec),
        result=stored_result(run),
        machine=torch and f"{run.device_name} with torch {torch}",
    )


def _without(keys: Keys, *names: str) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key not in names}


def _without_overridden(keys: Keys) -> dict[str, Any]:
    """Drop the learning rate and the resources, since the run's own replace them."""
    train = _without(keys.get("train") or {}, "lr")
    return _without(keys, "train", "resources") | ({"train": train} if train else {})


def _stream_limit(run: Run, suite: Suite) -> dict[str, Any]:
    """Return the `max_tokens` of a corpus from the hub: the largest budget among its scales."""
    task = (suite.tasks or {})[run.task]
    if (
        task.kind != "language"
        or task.max_tokens
        or not (task.corpus or "").startswith("hf:")
        or run.model
    ):
        return {}
    tokens = suite.largest_budget(run.task)
    return {"max_tokens": tokens + 1} if tokens else {}


def _scales(run: Run, suite: Suite, settings: Keys) -> dict[str, Keys]:
    """Return the run's scale, and a shorter one if that decided which sentence pairs are kept."""
    own = _without(
        _without_overridden(settings["scales"][run.scale]), "variants", "tasks", "decode"
    )
    task = (suite.tasks or {})[run.task]
    if task.kind == "translation" and task.too_long == "skip":
        contexts = {n: suite.scales[n].context or run.context for n in suite.scales_of(run.task)}
        shortest = min(contexts, key=contexts.__getitem__)
        if contexts[shortest] < run.context:
            return {run.scale: own, shortest: own | {"context": contexts[shortest]}}
    return {run.scale: own}


def _resources(run: Run, suite: Suite, record: JobRecord) -> dict[str, Any]:
    """Return the suite's resources, with the device, threads and ranks that the run really had."""
    asked = suite.resources_of(run.scale, run.task)
    keys = _without(asked.model_dump(exclude_defaults=True), "gpus", "ranks")
    if run.device == "cpu":
        keys.pop("accelerator", None)
    keys["device"] = run.device
    if threads := record.placement.get("threads"):
        keys["cpus"] = threads
    if (ranks := record.placement.get("ranks", asked.world)) > 1:
        keys["ranks"] = ranks
    return keys


def _suite_of_one_run(run: Run, settings: Keys, record: JobRecord) -> dict[str, Any]:
    """Under `match`, the suite also lists the baseline, which decides the variant's size."""
    suite, (name, test) = Suite.parse(settings), split_task_label(settings["tasks"], run.task)
    stored, run = _stored_run(run, record), replace(run, task=name)
    kept = {run.variant, run.baseline} if suite.match else {run.variant}
    task = _without_overridden(settings["tasks"][run.task]) | _stream_limit(run, suite)
    task = _without(task, "tests") | ({"tests": {test: task["tests"][test]}} if test else {})
    train = task.get("train", {}) | ({"lr": run.lr} if run.lr else {}) | {"precision": run.dtype}
    for key in ("micro_batch", "compile"):
        asked = getattr(suite.train_settings(run.scale, run.task), key)
        if (used := record.placement.get(key, asked)) is not None or asked is not None:
            train[key] = used
    return (
        _without(_without_overridden(settings), "baseline", "decode")
        | {
            "name": f"run-{run.run_id}",
            "variants": [entry for entry in settings["variants"] if variant_name(entry) in kept],
            "seeds": [run.seed],
            "scales": _scales(run, suite, settings),
            "tasks": {run.task: task | {"train": train}},
            "resources": _resources(run, suite, record),
        }
        | ({"baseline": run.baseline} if suite.match else {})
        | {"repeats": stored.model_dump(exclude_none=True)}
    )


def reproducing_command(run: Run, settings: Keys, record: JobRecord) -> str:
    """Return a shell command that repeats the run into a new store, from the suite's folder."""
    suite = _suite_of_one_run(run, settings, record)
    text, name = suite_text(suite), suite["name"]
    in_process = "" if "ranks" in suite["resources"] else " --in-process"  # ranks need Ray
    # A store may be someone else's, so none of its text may reach the shell as a command.
    file, db, end = shlex.quote(f"{name}.yaml"), shlex.quote(f"{name}.db"), "END"
    while end in text.split("\n"):
        end += "_"
    return f"cat > {file} <<'{end}'\n{text}{end}\nqkvbench run {file}{in_process} --db {db}"


def compare_with_stored(outcome: Finished | None, stored: StoredRun) -> str:
    """Return a sentence that says whether the run that was just made gave the stored result."""
    result = new_result(outcome) if outcome else None
    if result is None or stored.result is None:
        which = "the stored run" if result else "this run"
        return f"run {stored.run} cannot be compared, since {which} has no result"
    if result == stored.result:
        return f"run {stored.run} gave exactly the stored result: {result}"
    machine = f" on {stored.machine}" if stored.machine else ""
    return (
        f"warning: run {stored.run} gave another result: {result} now, and {stored.result}"
        f"{machine}; the data and the settings are the same, so the cause is the device or the "
        "version of qkvbench or torch"
    )
