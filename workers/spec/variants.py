"""Turns a variant as a user writes it, a name or a mapping, into a model's spec."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self, get_args

from workers.cache.eviction import RULES, Eviction
from workers.cache.formats import FORMATS, CacheFormat
from workers.errors import InputError, located, suggest
from workers.spec.applying import plan_new_layers
from workers.spec.base import Size, Spec, is_none
from workers.spec.design import RELEASED as RELEASED
from workers.spec.design import Change, Design
from workers.spec.io_layers import IOLayers
from workers.spec.method import MethodKeys, runs_in_words, with_method
from workers.spec.mixer import MixerSpec
from workers.spec.model import BuiltinMixer, ModelSpec
from workers.spec.plugin import UNNAMED_FILE, Plugin
from workers.spec.plugin_import import Modules
from workers.spec.plugin_methods import methods_of, with_methods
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


class WholeModel(MethodKeys):
    """A variant's keys that concern all of its layers together."""

    cla: Size | None = None
    balance: bool = False


RESERVED_KEYS = {"cache", "cla", "balance"}  # A plug-in's field hides any other of those keys.


@dataclass(frozen=True)
class Variant:
    name: str
    model: ModelSpec
    pattern: str
    """The layers in words, such as "3×kda, mla"."""

    @classmethod
    def of(cls, design: Design, model: ModelSpec, layers: str) -> Self:
        pattern = with_method(layers, design.cache)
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
    methods: dict[str, CacheFormat | Eviction] = field(default_factory=dict)
    """The plug-ins' formats and eviction rules, by the names that a suite gives them."""

    def add_plugin(self, source: str, file: str = UNNAMED_FILE, modules: Modules = ()) -> None:
        plugin = Plugin(source, file, modules)
        if not (plugin.classes() or methods_of(plugin)):
            raise InputError(
                'defines nothing; subclass MixerSpec with `kind: str = "my-name"`, or CacheFormat '
                'or Eviction with `name = "my-name"`'
            )
        for name, method in methods_of(plugin).items():
            if self._knows(name) or self.methods.setdefault(name, method) is not method:
                raise InputError(f'the name "{name}" is taken; give the plug-in another `name`')
        for kind, spec in plugin.classes().items():
            is_taken = is_builtin(kind) or kind in (RELEASED, *self.methods)
            if is_taken or self.plugins.get(kind, plugin) != plugin:
                raise InputError(f'the name "{kind}" is taken; give the plug-in another `kind`')
            if taken := sorted(spec.model_fields.keys() & RESERVED_KEYS):
                raise InputError(f"every variant has the key `{taken[0]}`; rename that field")
            if inspect.isabstract(spec):
                missing = ", ".join(sorted(spec.__abstractmethods__))
                raise InputError(f"{spec.__name__} must also define {missing}")
            self.plugins[kind] = plugin

    def resolve(self, entry: object, shape: Shape, ends: IOLayers | None = None) -> Variant:
        """Return a model to train from scratch, for a variant as it is written or its design."""
        design = entry if isinstance(entry, Design) else self.design(entry)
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
            keys, has_window = self._whole_model_keys(name, settings)
            if "layers" in settings:
                design = Design(name, self._written_pattern(settings))
            elif (kind := self._kind(name, settings, bool(keys))) in PATTERNS:
                design = Design(name, *self._preset_pattern(kind, settings))
            else:
                if kind.startswith("cla-") and _grouped(kind):
                    keys.setdefault("cla", kind.removeprefix("cla-"))
                    kind = "attention"
                design = Design(name, (self._change(kind, settings),))
            whole = WholeModel.parse(with_methods(keys, self.methods))
            method = whole.method(has_window)
        return replace(design, cla=whole.cla or 1, cache=method, balance=whole.balance)

    def _whole_model_keys(self, name: str, settings: Settings) -> tuple[Settings, bool]:
        """Take those keys out of the settings, and say whether the rest gives a window."""
        kind = str(settings.get("kind", name)).lower()
        own = self.plugins[kind].classes()[kind].model_fields if kind in self.plugins else {}
        taken = [key for key in WholeModel.model_fields if key in settings and key not in own]
        keys = {key: settings.pop(key) for key in taken}
        named = None if own else (FORMATS | RULES | self.methods).get(kind)
        is_bare = not keys and settings.keys() <= {"kind"}
        if isinstance(named, CacheFormat) or (named and ("keep" in keys or is_bare)):
            keys.setdefault("cache" if isinstance(named, CacheFormat) else "evict", kind)
            if "kind" in settings:
                settings["kind"] = "attention"
        windowed = not is_none(settings.get("window")) or kind in ("swa", "local-global")
        has_window = windowed and not own  # A plug-in's window has sinks only if it says so.
        has_method = not (is_none(keys.get("cache")) and is_none(keys.get("keep")))
        if keys.get("sinks") and not is_none(keys["sinks"]) and (has_window or not has_method):
            settings["sinks"] = keys["sinks"]
        return keys, has_window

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
