"""The public surface of the installed qkvbench, as plain data."""

import dataclasses
import inspect
import json
import tempfile
from pathlib import Path

from typer.main import get_command

import orchestrator.sizing
import qkvbench
from qkvbench.cli import app
from tests.dashboard.drawing import Drawn
from tests.suites import cli

VIEWS = ("results", "results_history", "decode_results", "decode_results_history")
VIEWS += ("serving_results", "serving_results_history", "downstream_results", "comparisons")
PAGES = ("tradeoffs", "compare", "speed", "runs", "sizing", "sql")
DOCUMENTED_MEMBERS = {
    "Mixer": "replayable forward initialise begin_step",
    "MixerSpec": "sized unsuited slots mixing_macs decode_macs build replace",
    "Projections": "__init__ split",
    "RMSNorm": "__init__",
    "Scenario": "parse",
    "Shape": "rotary bias",
    "Step": "append attend rotate recur convolve select swiglu positions decoding",
}


def _parameters(function):
    """Return each parameter's default, and its position unless it is keyword-only."""
    return {
        name: {
            "position": None if each.kind is each.KEYWORD_ONLY else position,
            "default": "required" if each.default is each.empty else str(each.default),
        }
        for position, (name, each) in enumerate(inspect.signature(function).parameters.items())
    }


def _describe(value):
    if not inspect.isclass(value):
        return {"parameters": _parameters(value)} if inspect.isroutine(value) else {}
    fields = getattr(value, "model_fields", ())
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
    members = DOCUMENTED_MEMBERS.get(value.__name__, "").split()
    return {name: {} for name in fields} | {n: _describe(getattr(value, n)) for n in members}


def _names(module):
    return {name: _describe(getattr(module, name)) for name in module.__all__}


def _commands():
    return {
        name: {
            "parameters": {
                "/".join(each.opts) if each.opts[0].startswith("-") else f"argument {position}": {
                    "default": "required" if each.required else str(each.default),
                    "environment": each.envvar,
                }
                for position, each in enumerate(command.params)
            }
        }
        for name, command in get_command(app).commands.items()
    }


def _suite_keys():
    """Return the keys of each section of the JSON Schema, with their defaults."""
    schema = json.loads(cli("schema").out)
    sections = {"Suite": schema} | schema["$defs"]
    sections["Variant"] = sections["Variant"]["anyOf"][1]
    return {
        name: {
            key: {"default": form["default"]} if "default" in form else {}
            for key, form in section["properties"].items()
        }
        for name, section in sections.items()
    }


def _columns(*command):
    return list(cli(*command, "--format", "json").rows()[0])


def _output_columns(db, suite):
    device = ("--memory", "80GB", "--bandwidth", "3TB/s", "--weights", "1GB")
    with tempfile.TemporaryDirectory() as folder:
        plan = _columns("plan", suite, "--db", Path(folder, "none.db"))
    return {
        "plan": plan,
        "results": _columns("results", "--db", db),
        "results --decode": _columns("results", "--decode", "--db", db),
        "check": _columns("check", "mha"),
        "size": _columns("size", "paper-300m", "--context", 128, *device),
    }


def describe_surface(db, suite):
    """Return the public surface. `db` is a store that holds the results of `suite`."""
    return {
        "qkvbench": _names(qkvbench),
        "orchestrator.sizing": _names(orchestrator.sizing),
        "commands": _commands(),
        "suite keys": _suite_keys(),
        "output columns": _output_columns(db, suite),
        "views": {v: list(qkvbench.query(f"SELECT * FROM {v}", db=db)) for v in VIEWS},
        "page addresses": {
            page: {key: {} for key in Drawn(page, db).app.query_params} for page in PAGES
        },
    }


def breaks(released, present, place="surface"):
    """List the changes that would break a program written against `released`."""
    if isinstance(released, list):  # columns keep their order, and new ones come last
        return [] if present[: len(released)] == released else [f"{place} is now {present}"]
    if not isinstance(released, dict):
        return [] if present == released else [f"{place} was {released!r} and is {present!r}"]
    found = [f"{place}: {name} is gone" for name in released if name not in present]
    if place.endswith("parameters"):
        added = (name for name in present if name not in released)
        found += [f"{place}: {n} is required" for n in added if present[n]["default"] == "required"]
    for name in released.keys() & present.keys():
        found += breaks(released[name], present[name], f"{place} > {name}")
    return found
