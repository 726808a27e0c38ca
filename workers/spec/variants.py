"""Turns a variant as a user writes it, a name or a mapping, into a model's spec."""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import cycle, groupby, islice
from typing import get_args

from workers.errors import InputError, UnsuitedError, located, suggest
from workers.spec.attention import AttentionSpec
from workers.spec.base import Size, Spec
from workers.spec.cache import FormatName
from workers.spec.io_layers import IOLayers
from workers.spec.mixer import MixerSpec
from workers.spec.model import BuiltinMixer, ModelSpec
from workers.spec.plugin import UNNAMED_FILE, PluginSpec, plugin_classes
from workers.spec.released_variants import changed_model
from workers.spec.shape import Shape

Settings = dict[str, object]
Layer = tuple[str, MixerSpec]  # with the name that the user knows it by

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
RELEASED = "released"  # a released model as it is
CAUSAL_NAMES = [*NAMED, "gqa", "gqa-2", "q-gqa-2", "gta-2", "cla-2", "swa", *KINDS, *PATTERNS]
BUILTIN_NAMES = [*CAUSAL_NAMES, *ENCODER_NAMED]


class _Ratio(Spec):
    ratio: Size


class WholeModel(Spec):
    """A variant's keys that concern all of its layers together."""

    cache: FormatName | None = None
    cla: Size | None = None


@dataclass(frozen=True)
class Variant:
    name: str
    model: ModelSpec
    pattern: str
    """The layers in words, such as "3×kda, mla"."""


def canonical_name(name: str) -> str:
    """Return the usual spelling of a built-in name or alias. Other names are left alone."""
    lower = ALIASES.get(name.lower(), name.lower())
    return lower if lower in BUILTIN_NAMES or _grouped(lower) else name


def _grouped(name: str) -> re.Match[str] | None:
    return re.fullmatch(r"(gqa|q-gqa|gta|cla)-(\d{1,6})", name)


def is_builtin(name: str) -> bool:
    name = canonical_name(name).lower()
    return name in BUILTIN_NAMES or bool(_grouped(name))


def _is_reserved(name: str) -> bool:
    """Plug-ins could have these names before the designs were built in, and so they still can."""
    return is_builtin(name) and not re.fullmatch(r"low-rank|gta|(gta|cla)-\d+", name)


def _named_settings(name: str, shape: Shape) -> Settings | None:
    if grouped := _grouped(name):
        family, count = grouped.groups()
        by_family: dict[str, Settings] = {"q-gqa": {"share": "kv"}, "gta": {"kind": "gta"}}
        return {} if family == "cla" else {"kv_heads": count, **by_family.get(family, {})}
    if name == "gqa":  # four query heads to a group, or fewer if that would leave only one group
        group = next((n for n in (4, 2) if shape.heads % n == 0 and shape.heads > n), 1)
        return {"kv_heads": shape.heads // group}
    if name == "swa":
        return {"window": max(1, shape.context // 4)}
    return {"kind": name} if name in KINDS else (NAMED | ENCODER_NAMED).get(name)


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

    plugin_sources: dict[str, str] = field(default_factory=dict)
    """The source that defines each plug-in kind."""
    _files: dict[str, str] = field(default_factory=dict)

    def add_plugin(self, source: str, file: str = UNNAMED_FILE) -> None:
        for kind, spec in plugin_classes(source, file).items():
            if _is_reserved(kind) or self.plugin_sources.get(kind, source) != source:
                raise InputError(f'the name "{kind}" is taken; give the plug-in another `kind`')
            if inspect.isabstract(spec):
                missing = ", ".join(sorted(spec.__abstractmethods__))
                raise InputError(f"{spec.__name__} must also define {missing}")
            self.plugin_sources[kind], self._files[kind] = source, file

    def resolve(self, entry: object, shape: Shape, ends: IOLayers | None = None) -> Variant:
        with located(name := variant_name(entry)):
            layers, cache = self._design(name, _split(entry)[1], shape)
            if RELEASED not in self.plugin_sources and RELEASED in dict(layers):
                raise UnsuitedError("the scale names no released `model`")
            model = ModelSpec.of(shape, [mixer for _, mixer in layers], ends).with_cache(cache)
        return Variant(name, model, _in_words([label for label, _ in layers], shape.layers, cache))

    def resolve_released(self, entry: object, released: ModelSpec) -> Variant:
        """Return a released model with only those changes that the variant names."""
        with located(name := variant_name(entry)):
            layers, cache = self._design(name, _split(entry)[1], released.shape)
            if layers[1:] and layers[-1][0] == "mha" and "layers" not in _split(entry)[1]:
                layers[-1] = RELEASED, layers[-1][1]  # `local-global` names windows, and not heads
            model = changed_model(released, layers).with_cache(cache)
        return Variant(
            name, model, _in_words([label for label, _ in layers], len(model.mixers), cache)
        )

    def whole_model_keys(self, name: str, settings: Settings) -> WholeModel:
        """Pop the keys that are no layer's own. A plug-in keeps its own fields of those names."""
        kind = canonical_name(str(settings.get("kind", name))).lower()
        source = self.plugin_sources.get(kind)
        own = plugin_classes(source, self._files[kind])[kind].model_fields if source else ()
        keys = {
            key: settings.pop(key)
            for key in WholeModel.model_fields
            if key in settings and key not in own
        }
        if keys and not (settings or self._knows(name) or name.lower() == RELEASED):
            settings["kind"] = "attention"  # the name is only a label
        if kind.startswith("cla-") and _grouped(kind) and not source:
            keys.setdefault("cla", kind.removeprefix("cla-"))
        return WholeModel.parse(keys)

    def _design(
        self, name: str, settings: Settings, shape: Shape
    ) -> tuple[list[Layer], FormatName | None]:
        whole = self.whole_model_keys(name, settings)
        layers = self._layers(name, settings, shape)
        return _with_shared_caches(layers, whole.cla, shape.layers), whole.cache

    def _knows(self, name: str) -> bool:
        return is_builtin(name) or name.lower() in self.plugin_sources

    def _kind(self, name: str | None, settings: Settings) -> str:
        """Pop `kind` from the settings. It defaults to a known name, or else to attention."""
        implied = name if name and (self._knows(name) or not settings) else "attention"
        kind = str(settings.pop("kind", implied))
        if not self._knows(kind) and kind.lower() != RELEASED:
            choices = [*BUILTIN_NAMES, RELEASED, *self.plugin_sources]
            raise InputError(f'unknown variant "{kind}"; {suggest(kind, choices)}')
        return canonical_name(kind).lower()

    def _layers(self, name: str, settings: Settings, shape: Shape) -> list[Layer]:
        if "layers" in settings:
            return self._written_pattern(settings, shape)
        kind = self._kind(name, settings)
        if kind in PATTERNS:
            return self._preset_pattern(kind, settings, shape)
        return [(kind, self._mixer(kind, settings, shape))]

    def _written_pattern(self, settings: Settings, shape: Shape) -> list[Layer]:
        entries = settings.pop("layers")
        if settings:
            raise InputError(f"{next(iter(settings))}: beside `layers`, set this on each layer")
        if not isinstance(entries, list) or not entries:
            raise InputError("layers: write a list of mixers, such as [kda, kda, kda, mla]")
        _require_depth(len(entries), shape)
        layers = []
        for index, entry in enumerate(entries):
            with located(f"layers[{index}]"):
                name, own = _split(entry)
                kind = self._kind(name, own)
                if kind in PATTERNS or (
                    kind.startswith("cla-") and kind not in self.plugin_sources
                ):
                    raise InputError(f"{kind} is a pattern itself; list its layers instead")
                layers.append((name or kind, self._mixer(kind, own, shape)))
        return layers

    def _preset_pattern(self, kind: str, settings: Settings, shape: Shape) -> list[Layer]:
        """Expand a hybrid. Its settings go to the cheap layers.

        In `local-global`, every setting but the window and its sinks goes to the global layer too.
        """
        cheap, ratio, full = PATTERNS[kind]
        if "ratio" in settings:
            ratio = _Ratio.parse({"ratio": settings.pop("ratio")}).ratio
        else:
            ratio = max(1, min(ratio, shape.layers - 1))
        _require_depth(ratio + 1, shape)
        shared = {**settings, "window": None, "sinks": None} if kind == "local-global" else {}
        first = (cheap, self._mixer(cheap, settings, shape))
        return [*[first] * ratio, (full, self._mixer(full, shared, shape))]

    def _mixer(self, kind: str, settings: Settings, shape: Shape) -> MixerSpec:
        if source := self.plugin_sources.get(kind):
            file = self._files[kind]
            return PluginSpec.wrap(plugin_classes(source, file)[kind].parse(settings), source, file)
        merged = {"kind": "attention", **(_named_settings(kind, shape) or {}), **settings}
        spec = KINDS[str(merged["kind"])]
        for key in settings:
            owners = [other for other, cls in KINDS.items() if key in cls.model_fields]
            if owners and key not in spec.model_fields:
                raise InputError(f"{key}: {_why_not(key, kind)}; it applies to {', '.join(owners)}")
        return spec.parse(merged)


def _with_shared_caches(layers: list[Layer], run: int | None, depth: int) -> list[Layer]:
    """Let each run of layers use the keys and values of its first (cross-layer attention)."""
    if not run or run == 1:
        return layers
    if run > depth:
        raise InputError(f"cla: {run} layers cannot share a cache in a model of {depth}; lower it")
    if other := next(
        (name for name, mixer in layers if not isinstance(mixer, AttentionSpec)), None
    ):
        raise InputError(f"cla: only softmax attention shares keys and values, and {other} is none")
    shared = []
    for layer in range(math.lcm(run, len(layers))):
        label, first = layers[(layer - layer % run) % len(layers)]
        label = "attention" if label.startswith("cla-") else label
        shared.append(
            ("shared", first.replace(layers_back=layer % run)) if layer % run else (label, first)
        )
    return shared[:depth]


def _in_words(labels: list[str], depth: int, cache: FormatName | None) -> str:
    if depth % len(labels):  # the last repeat is cut short, so show every layer
        labels = list(islice(cycle(labels), depth))
    runs = [(len(list(run)), label) for label, run in groupby(labels)]
    words = ", ".join(f"{n}×{label}" if n > 1 else label for n, label in runs)
    return f"{words} in {cache}" if cache else words


def _why_not(key: str, kind: str) -> str:
    latent = kind.endswith(("mla", "dsa"))
    if key in ("kv_heads", "share") and latent:
        return f"{kind} already has one latent as the key and value of all heads"
    if key in ("window", "sinks") and not latent:
        return f"{kind} keeps a fixed state, with no tokens for a window to drop"
    return f"{kind} has no such part"


def _require_depth(pattern_length: int, shape: Shape) -> None:
    if pattern_length > shape.layers:
        raise InputError(
            f"the pattern has {pattern_length} layers, but the scale only {shape.layers}; "
            "shorten the pattern or deepen the scale"
        )
