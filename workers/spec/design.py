"""A design is a variant as it was written, before it is applied to any model."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from workers.errors import located
from workers.spec.method import Method
from workers.spec.mixer import MixerSpec
from workers.spec.plugin import Plugin
from workers.spec.recurrent import RecurrentSpec
from workers.spec.shape import Shape

RELEASED = "released"  # a released model as it is


@dataclass(frozen=True, eq=False)
class Change:
    """What a design asks of one layer."""

    label: str
    """The name that the user knows it by."""
    kind: str
    """The built-in name, or the plug-in's."""
    spec: type[MixerSpec]
    settings: Mapping[str, object]
    """Those that the name stands for, and those written beside it."""
    plugin: Plugin | None = None
    place: str = ""
    """Its key within the variant, for messages."""

    @property
    def is_recurrent(self) -> bool:
        return issubclass(self.spec, RecurrentSpec)

    def located(self) -> AbstractContextManager[None]:
        return located(self.place) if self.place else nullcontext()

    def mixer(self, shape: Shape, **own: object) -> MixerSpec:
        """Return the mixer, not yet sized. `own` fills in the settings that are left open."""
        if self.plugin:
            return self.plugin.parse(self.kind, self.settings)
        return self.spec.parse({**self._from_shape(shape), **own, **self.settings})

    def _from_shape(self, shape: Shape) -> dict[str, object]:
        match self.kind:
            case "mha":
                return {"kv_heads": shape.heads}
            case "gqa":  # four query heads to a group, or fewer if that would leave only one group
                group = next((n for n in (4, 2) if shape.heads % n == 0 and shape.heads > n), 1)
                return {"kv_heads": shape.heads // group}
            case "swa":
                return {"window": max(1, shape.context // 4)}
        return {}


@dataclass(frozen=True)
class Design:
    name: str
    pattern: tuple[Change, ...]
    """The changes, which repeat over the layers."""
    adapts: bool = False
    """Whether the pattern is a preset's cheap layers and full layer, whose ratio was left open."""
    cla: int = 1
    cache: Method | None = None
    balance: bool = False
