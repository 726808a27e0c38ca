"""The JSON Schema of a suite file, for editors. Checks that depend on a scale are `plan`'s."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from orchestrator.suite.settings import PRESETS, Suite, check_label
from workers.spec.settings import TASK_KINDS, as_list, distinct
from workers.spec.variants import ALIASES, BUILTIN_NAMES, KINDS, RELEASED, WholeModel

Json = dict[str, Any]
BOUNDS = {"ge": "minimum", "le": "maximum"}


def _one_or_many(item: Json) -> Json:
    return {"anyOf": [item, {"type": "array", "items": item, "minItems": 1}]}


class _SuiteSchemaGenerator(GenerateJsonSchema):
    """Adds the short forms that a suite allows: one value for a list, and `none`."""

    def generate_inner(self, schema: Any) -> Json:
        """Rename the bounds that follow a validator, for which pydantic uses its own names."""
        return {BOUNDS.get(key, key): each for key, each in super().generate_inner(schema).items()}

    def function_before_schema(self, schema: Any) -> Json:
        found = super().function_before_schema(schema)
        if schema["function"]["function"] is as_list:
            return _one_or_many(found["items"])
        return found

    def function_after_schema(self, schema: Any) -> Json:
        found = super().function_after_schema(schema)
        if schema["function"]["function"] is distinct:
            found["anyOf"][1]["uniqueItems"] = True
        elif schema["function"]["function"] is check_label:
            found |= {"minLength": 1, "maxLength": 100}
        return found

    def nullable_schema(self, schema: Any) -> Json:
        return {"anyOf": [self.generate_inner(schema["schema"]), {"enum": ["none", None]}]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _variant(mixers: list[Json]) -> Json:
    """Return a variant's schema. It allows unknown names and keys, which a plug-in may define."""
    name = {"type": "string", "examples": [*BUILTIN_NAMES, *ALIASES, RELEASED]}
    forms: dict[str, list[Json]] = {}
    for mixer in mixers:
        for key, form in mixer["properties"].items():
            if form not in forms.setdefault(key, []):
                forms[key].append(form)
    keys: Json = {key: {"anyOf": each} for key, each in forms.items()}
    layers = {"type": "array", "items": {"$ref": "#/$defs/Variant"}, "minItems": 1}
    ratio = {"type": "integer", "minimum": 1}
    keys |= {"name": name, "kind": name, "ratio": ratio, "layers": layers}
    return {"anyOf": [name, {"type": "object", "properties": keys}]}


def suite_schema() -> Json:
    mixers: list[type] = [*dict.fromkeys(KINDS.values()), WholeModel]
    models = [(model, "validation") for model in (Suite, *mixers)]
    defined = models_json_schema(models, schema_generator=_SuiteSchemaGenerator)[1]["$defs"]  # type: ignore[arg-type]
    defined["Variant"] = _variant([defined.pop(mixer.__name__) for mixer in mixers])

    for kind in TASK_KINDS.keys() - {"language"}:
        defined[TASK_KINDS[kind].__name__].setdefault("required", []).append("kind")

    language = defined["LanguageSettings"]
    language["anyOf"] = [{"required": [key]} for key in ("corpus", "test", "tests")]
    tests = language["properties"]["tests"]["anyOf"][0]["additionalProperties"]
    tests["anyOf"].append({"type": "string"})

    suite, scale, preset = defined.pop("Suite"), defined["Scale"], {"enum": list(PRESETS)}
    scale["properties"]["preset"] = {"enum": [*PRESETS, "none", None]}
    scale["anyOf"] = [{"required": scale.pop("required")}, {"required": ["preset"]}]
    keys = suite["properties"]
    keys["variants"] = _one_or_many({"$ref": "#/$defs/Variant"})
    keys["scales"]["additionalProperties"] = {
        "anyOf": [{"$ref": "#/$defs/Scale"}, {"$ref": "#/$defs/ReleasedScale"}, preset]
    }
    keys["scales"] = {"anyOf": [keys["scales"], _one_or_many(preset)]}
    suite["required"].remove("name")
    return {"$schema": _SuiteSchemaGenerator.schema_dialect, **suite, "$defs": defined}
