"""Turns a variant as a user writes it, a name or a mapping, into a model's spec."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self, get_args

from pydantic import TypeAdapter, field_validator

from workers.cache.formats import FORMATS
from workers.errors import InputError, located, suggest
from workers.spec.applying import plan_new_layers
from workers.spec.base import Size, Spec
from workers.spec.cache import FormatName
from workers.spec.design import RELEASED as RELEASED
from workers.spec.design import Change, Design
from workers.spec.io_layers import IOLayers
from workers.spec.layer_plan import CacheFormats, LayerFormats, runs_in_words
from workers.spec.mixer import MixerSpec
from workers.spec.model import BuiltinMixer, ModelSpec
from workers.spec.plugin import UNNAMED_FILE, Plugin
from workers.spec.plugin_import import Modules
from workers.spec.shape import Depth, Shape

Settings = dict[str, object]

KINDS: dict[str, type[MixerSpec]] = {
    kind: spec
    for spec in get_args(BuiltinMixer)
    for kind in get_args(spec.model_fields["kind"].annotation)
}
NAMED: dict[str, Settings] = {
    "mha": {},
    "mqa": {"kv_heads": 1},
    "q-k=v": {"share": "kv"},
    "q=k-v": {"share": "qk"},
    "q=k=v": {"share": "qkv"},
    "q-mqa": {"share": "kv", "kv_heads": 1},
    "gated": {"gate": True, "qk_norm": True, "rope_fraction": 0.25},
    "low-rank": {"rank": "half"},
    "gated-mla": {"kind": "mla", "gate": True},
}
ENCODER_NAMED: dict[str, Settings] = {
    "q=k-v+": {"share": "qk", "plus": True},
    "q=k=v+": {"share": "qkv", "plus": True},
}
ALIASES = {"qkv": "mha", "k=v": "q-k=v", "q≠k=v": "q-k=v", "q=k": "q=k-v", "q=k≠v": "q=k-v"}
ALIASES |= {"q=k+": "q=k-v+", "q=k≠v+": "q=k-v+"}
# The cheap layer, how many of it come before each full layer, and the full layer.
PATTERNS = {
    "local-global": ("swa", 3, "mha"),
    "hybrid-deltanet": ("gated-deltanet", 3, "gated"),
    "hybrid-kda": ("kda", 3, "gated-mla"),
    "hybrid-lightning": ("lightning", 7, "mla"),
    "hybrid-mamba2": ("mamba2", 7, "gqa"),
}
CAUSAL_NAMES = [*NAMED, "gqa", "gqa-2", "q-gqa-2", "gta-2", "cla-2", "swa", *KINDS, *PATTERNS]
BUILTIN_NAMES = [*CAUSAL_NAMES, *ENCODER_NAMED]


class _Ratio(Spec):
    ratio: Depth


class WholeModel(Spec):
    """A variant's keys that concern all of its layers together."""

    cache: FormatName | CacheFormats | None = None
    cla: Size | None = None
    balance: bool = False

    @field_validator("cache", mode="before", json_schema_input_type=LayerFormats | CacheFormats)
    @classmethod
    def _read_formats(cls, value: object) -> object:
        """Equal formats become their one name, so that equal models have equal specs."""
        if isinstance(value, list | tuple):
            value = {"keys": value, "values": value}
        if not isinstance(value, Mapping):
            return TypeAdapter(FormatName | None).validate_python(value)
        formats = CacheFormats.model_validate(value)
        is_one = formats.keys == formats.values and not isinstance(formats.keys, tuple)
        return formats.keys if is_one else formats


@dataclass(frozen=True)
class Variant:
    name: str
    model: ModelSpec
    pattern: str
    """The layers in words, such as "3×kda, mla"."""

    @classmethod
    def of(cls, design: Design, model: ModelSpec, layers: str) -> Self:
        pattern = f"{layers} in {design.cache}" if design.cache else layers
        return cls(design.name, model.replace(cache=design.cache), pattern)


def canonical_name(name: str) -> str:
    """Return the usual spelling of a built-in name or alias. Other names are left alone."""
    lower = ALIASES.get(name.lower(), name.lower())
    return lower if lower in BUILTIN_NAMES or _grouped(lower) else name


def _grouped(name: str) -> re.Match[str] | None:
    return re.fullmatch(r"(gqa|q-gqa|gta|cla)-(\d{1,6})", name)


def is_builtin(name: str) -> bool:
    name = canonical_name(name).lower()
    return name in BUILTIN_NAMES or bool(_grouped(name))


def _named_settings(name: str) -> Settings:
    """Return the settings that a built-in name stands for in every model."""
    if grouped := _grouped(name):
        family, count = grouped.groups()
        by_family: dict[str, Settings] = {"q-gqa": {"share": "kv"}, "gta": {"kind": "gta"}}
        return {} if family == "cla" else {"kv_heads": count, **by_family.get(family, {})}
    return {"kind": name} if name in KINDS else (NAMED | ENCODER_NAMED).get(name, {})


def _split(entry: object) -> tuple[str | None, Settings]:
    """Return a variant's name, if it has one, and its other keys."""
    if isinstance(entry, str):
        return canonical_name(entry), {"kind": entry}
    if not isinstance(entry, Mapping):
        raise InputError("write a name such as mha, or a mapping such as {name: x, kv_heads: 2}")
    settings = dict(entry)
    name = settings.pop("name", None)
    if name is not None and not isinstance(name, str):
        raise InputError("name: must be text")
    return name and canonical_name(name), settings


def variant_name(entry: object) -> str:
    if name := _split(entry)[0]:
        return name
    raise InputError("name: this key is required; add it")


@dataclass
class Catalogue:
    """The built-in variants and those of a suite's plug-ins."""

    plugins: dict[str, Plugin] = field(default_factory=dict)
    """The plug-in that defines each kind."""

    def add_plugin(self, source: str, file: str = UNNAMED_FILE, modules: Modules = ()) -> None:
        plugin = Plugin(source, file, modules)
        for kind, spec in plugin.classes().items():
            if is_builtin(kind) or kind == RELEASED or self.plugins.get(kind, plugin) != plugin:
                raise InputError(f'the name "{kind}" is taken; give the plug-in another `kind`')
            if taken := sorted(spec.model_fields.keys() & WholeModel.model_fields):
                raise InputError(f"every variant has the key `{taken[0]}`; rename that field")
            if inspect.isabstract(spec):
                missing = ", ".join(sorted(spec.__abstractmethods__))
                raise InputError(f"{spec.__name__} must also define {missing}")
            self.plugins[kind] = plugin

    def resolve(self, entry: object, shape: Shape, ends: IOLayers | None = None) -> Variant:
        """Return a model to train from scratch."""
        design = self.design(entry)
        with located(design.name):
            if design.balance:
                raise InputError(
                    "balance: only a released model can be balanced; `save` the trained model, "
                    "and name its folder as the `model` of a scale"
                )
            layers = plan_new_layers(design, shape, ends)
        model = ModelSpec.of_layers(shape, [e.conversion for e in layers if e.conversion], ends)
        return Variant.of(design, model, runs_in_words([each.label for each in layers]))

    def design(self, entry: object) -> Design:
        """Read a variant as it is written in a suite."""
        with located(name := variant_name(entry)):
            settings = _split(entry)[1]
            keys = {key: settings.pop(key) for key in WholeModel.model_fields if key in settings}
            form = str(settings.get("kind", name)).lower()
            if form in FORMATS and form not in self.plugins:  # the model with its cache in it
                keys.setdefault("cache", form)
                if "kind" in settings:
                    settings["kind"] = "attention"
            if "layers" in settings:
                design = Design(name, self._written_pattern(settings))
            elif (kind := self._kind(name, settings, bool(keys))) in PATTERNS:
                design = Design(name, *self._preset_pattern(kind, settings))
            else:
                if kind.startswith("cla-") and _grouped(kind):
                    keys.setdefault("cla", kind.removeprefix("cla-"))
                    kind = "attention"
                design = Design(name, (self._change(kind, settings),))
            whole = WholeModel.parse(keys)
        return replace(design, cla=whole.cla or 1, cache=whole.cache, balance=whole.balance)

    def _knows(self, name: str) -> bool:
        return is_builtin(name) or name.lower() in (RELEASED, *self.plugins)

    def _kind(self, name: str | None, settings: Settings, has_keys: bool = False) -> str:
        """Pop `kind` from the settings. It defaults to a known name, or else to attention."""
        is_label = not name or (not self._knows(name) and (settings or has_keys))
        kind = str(settings.pop("kind", "attention" if is_label else name))
        if not self._knows(kind):
            if kind.lower() in FORMATS:
                raise InputError(f"{kind} is a format; write it under the variant's key `cache`")
            choices = [*BUILTIN_NAMES, *FORMATS, RELEASED, *self.plugins]
            raise InputError(f'unknown variant "{kind}"; {suggest(kind, choices)}')
        return canonical_name(kind).lower()

    def _written_pattern(self, settings: Settings) -> tuple[Change, ...]:
        entries = settings.pop("layers")
        if settings:
            raise InputError(f"{next(iter(settings))}: beside `layers`, set this on each layer")
        if not isinstance(entries, list) or not entries:
            raise InputError("layers: write a list of mixers, such as [kda, kda, kda, mla]")
        pattern = []
        for index, entry in enumerate(entries):
            with located(place := f"layers[{index}]"):
                name, own = _split(entry)
                kind = self._kind(name, own)
                if kind in PATTERNS or (kind.startswith("cla-") and _grouped(kind)):
                    raise InputError(f"{kind} is a pattern itself; list its layers instead")
                pattern.append(replace(self._change(kind, own), label=name or kind, place=place))
        return tuple(pattern)

    def _preset_pattern(self, kind: str, settings: Settings) -> tuple[tuple[Change, ...], bool]:
        """Expand a hybrid, and say whether its ratio is open. Its settings go to the cheap layers.

        In `local-global`, every setting but the window and its sinks goes to the global layer too.
        """
        (cheap, ratio, full), is_open = PATTERNS[kind], "ratio" not in settings
        ratio = _Ratio.parse({"ratio": settings.pop("ratio", ratio)}).ratio
        last = self._change(full, {})
        if kind == "local-global":  # it names windows, and not the number of heads
            shared = {**settings, "window": None, "sinks": None}
            last = replace(self._change("attention", shared), label=full)
        return (*[self._change(cheap, settings)] * ratio, last), is_open

    def _change(self, kind: str, settings: Settings) -> Change:
        if plugin := self.plugins.get(kind):
            return Change(kind, kind, plugin.classes()[kind], settings, plugin)
        merged = {"kind": "attention", **_named_settings(kind), **settings}
        spec = KINDS[str(merged["kind"])]
        for key in settings:
            owners = [other for other, cls in KINDS.items() if key in cls.model_fields]
            if owners and key not in spec.model_fields:
                raise InputError(f"{key}: {_why_not(key, kind)}; it applies to {', '.join(owners)}")
        return Change(kind, kind, spec, merged)


def _why_not(key: str, kind: str) -> str:
    latent = kind.endswith(("mla", "dsa"))
    if key in ("kv_heads", "share") and latent:
        return f"{kind} already has one latent as the key and value of all heads"
    if key in ("window", "sinks") and not latent:
        return f"{kind} keeps a fixed state, with no tokens for a window to drop"
    return f"{kind} has no such part"
