"""The schema and the loader agree on every key, in JSON, in YAML, with `--set` and in Python."""

import json
import re
from copy import deepcopy
from functools import reduce
from operator import getitem

import pytest
import yaml
from jsonschema import Draft202012Validator

from orchestrator.resolution.validation import check_variants
from orchestrator.suite.json_schema import suite_schema
from orchestrator.suite.loading import load_suite
from orchestrator.suite.settings import Scale, Suite
from tests.suites import write_suite
from workers.errors import InputError
from workers.spec.base import Spec
from workers.spec.settings import TASK_KINDS
from workers.spec.variants import Catalogue

SCHEMA = suite_schema()
SHAPE = {"layers": 4, "width": 64, "heads": 4, "context": 32}
BASE = {"name": "s", "variants": "mha", "scales": {"s": SHAPE}, "tasks": {"t": {"corpus": "c"}}}
TASKS = {
    "language": {"corpus": "c", "test": "t"},
    "synthetic": {"problem": "sort"},
    "recall": {},
    "images": {"dataset": "d"},
    "set-anomaly": {"dataset": "d", "features": "f"},
    "translation": {"corpus": ["a", "b"]},
}
# Where each section of the schema stands in a suite, and its required keys.
SECTIONS = {
    "Suite": ("", BASE),
    "Scale": ("scales.s", SHAPE | {"head_dim": 16}),
    "ReleasedScale": ("scales.s", {"model": "m", "context": 32}),
    "SeedSearch": ("seeds", {"within": 1}),
    "TrainSettings": ("train", {}),
    "DecodeSettings": ("decode", {"contexts": 8}),
    "Resources": ("resources", {}),
    "StoredRun": ("repeats", {"run": "r"}),
    "Question": ("shrink", {}),
    "RetrievalTest": ("tasks.t.tests.x", {"retrieval": 32}),
    "Holdout": ("tasks.t.holdout", {}),
    "TextTest": ("tasks.t.tests.x", {"test": "t"}),
    "DownstreamTest": ("tasks.t.tests.x", {"lm_eval": "e"}),
    "PassKeyTest": ("tasks.t.tests.x", {"pass_key": 32}),
    **{TASK_KINDS[k].__name__: ("tasks.t", {"kind": k, **keys}) for k, keys in TASKS.items()},
}
# What a text means, and how keys go together, is beyond a schema.
BEYOND_THE_SCHEMA = "unknown encoding|as an amount of memory|over the limit|give a whole number"


def values_for(form):
    """Yield each value that a key's schema names, and those just beyond its bounds."""
    yield from form.get("enum", ())
    yield from (form[key] for key in ("const", "default") if key in form)
    for bound in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        if bound in form:
            yield from (form[bound] + step for step in (-1, 0, 1))
    yield from {"boolean": [True, False], "string": ["a", ""]}.get(form.get("type"), ())
    for each in form.get("anyOf", ()):
        yield from values_for(each)
    for item in list(values_for(form["items"]))[:2] if "items" in form else ():
        yield from ([item], [item, item])


def with_value(path, value, data=BASE):
    data, (*parents, last) = deepcopy(data), path.split(".")
    reduce(lambda node, key: node.setdefault(key, {}), parents, data)[last] = value
    return data


def outcome(load):
    try:
        return load()
    except InputError as error:
        return str(error)


def test_the_sweep_covers_every_section():
    of_variants = {"Variant", "CacheFormats", "Evict"}
    assert SECTIONS.keys() == {"Suite", *SCHEMA["$defs"]} - of_variants


@pytest.mark.parametrize("section", SECTIONS)
def test_every_key_takes_what_the_schema_says_however_it_is_written(tmp_path, section):
    def load(text, *overrides):
        (tmp_path / "s").write_text(text)
        return outcome(lambda: load_suite(tmp_path / "s", overrides).suite)

    (place, required), disagreements = SECTIONS[section], []
    base = with_value(place, required) if place else BASE
    for key, form in SCHEMA["$defs"].get(section, SCHEMA)["properties"].items():
        path = f"{place}.{key}".lstrip(".")
        for text in dict.fromkeys(map(json.dumps, ["none", None, [], *values_for(form)])):
            data = with_value(path, json.loads(text), base)
            found = load(json.dumps(data, indent="\t"))
            valid = Draft202012Validator(SCHEMA).is_valid(data)
            if isinstance(found, str):
                agree = not valid or re.search(BEYOND_THE_SCHEMA, found)
            else:
                others = load(yaml.dump(data)), load(json.dumps(base), f"{path}={text}")
                agree = valid and all(each == found for each in (*others, Suite.parse(data)))
                # Only where a name or a choice is required is `none` anything but no value.
                if text == '"none"' and key != "positions" and "null" in json.dumps(form):
                    agree = agree and reduce(getitem, path.split("."), found.model_dump()) is None
            if not agree:
                disagreements.append((path, text, valid, str(found)[-120:]))
    assert not disagreements, "\n".join(map(str, disagreements))


def test_none_is_no_value_for_every_optional_key_of_a_variant():
    shape, catalogue, tried = Scale.parse(SHAPE).shape(256), Catalogue(), set()
    for key, form in SCHEMA["$defs"]["Variant"]["anyOf"][1]["properties"].items():
        for kind in ("attention", "mla") if '"none"' in json.dumps(form) else ():
            null, word = (
                outcome(lambda: catalogue.resolve({"name": kind, key: value}, shape))  # noqa: B023
                for value in (None, "none")
            )
            if not isinstance(null, str):
                assert word == null, key
                tried.add(key)
    assert tried >= {"window", "cache", "query_rank"}


@pytest.mark.parametrize(
    ("text", "code"), [("none", "none"), ("None", "none"), ('"none"', "none"), ("null", "rotary")]
)
def test_positions_none_gives_a_model_with_no_position_code(tmp_path, text, code):
    scales = f"{{s: {{layers: 1, width: 8, heads: 1, context: 8, positions: {text}}}}}"
    for file in (
        load_suite(write_suite(tmp_path, scales=scales)),
        load_suite(write_suite(tmp_path), [f"scales.tiny.positions={text}"]),
    ):
        (scale,) = file.suite.scales.values()
        assert scale.shape(256).position_code == code


def test_set_reaches_into_a_key_that_json_gives_as_none(tmp_path):
    (path := tmp_path / "s.json").write_text(json.dumps(BASE | {"train": "none", "name": "🚀"}))
    suite = load_suite(path, ["train.steps=7"]).suite
    assert (suite.train.steps, suite.name) == (7, "🚀")


def test_a_variant_that_is_named_none_can_be_the_baseline(tmp_path):
    path = write_suite(tmp_path, variants="[mha, {name: none, kv_heads: 1}]", baseline="'none'")
    assert check_variants(load_suite(path))[1] == "none"
    assert check_variants(load_suite(write_suite(tmp_path, baseline="none")))[1] == "mha"


def test_a_plug_in_s_settings_take_none_and_keep_it_as_their_own_text():
    class Settings(Spec):
        windows: tuple[int | None, ...] = ()
        norm: str | None = "none"

    settings = Settings.parse({"windows": ["none", "4"]})
    assert (settings.windows, settings.norm) == ((None, 4), "none")
    assert Settings.model_validate_json(settings.model_dump_json()) == settings
