"""What each kind of layer keeps, in the slots that our own mixers declare."""

from dataclasses import dataclass
from typing import Self

from workers.spec.cache import Slot

WINDOW_NOTE = (
    "Window layers count min(context, window) tokens. An engine that gives all layers one cache "
    "length keeps the whole context in them; transformers keeps one token less between steps."
)
KEY_IS_VALUE_NOTE = "K=V layers count one tensor; transformers keeps two."
LATENT_NOTE = (
    "Latent layers count the latent and the rotary key. An engine that expands them keeps a key "
    "and a value for every head, which is many times more."
)
STATE_NOTE = (
    "Recurrent state counts 4 bytes an element. Engines that cache prefixes or speculate keep "
    "several copies of it."
)
CONV_NOTE = "A convolution counts kernel - 1 columns; transformers mostly keeps one more."
SHARED_NOTE = (
    "Layers that reuse another layer's cache count nothing; an engine without sharing keeps a "
    "copy for each."
)


@dataclass(frozen=True)
class Layer:
    label: str
    slots: tuple[Slot, ...] = ()
    borrowed: tuple[Slot, ...] = ()
    """Another layer's slots, which this one reads and does not store."""
    head_dim: int | None = None
    """The width of an attention head, where the layer has any."""
    notes: tuple[str, ...] = ()

    def __add__(self, other: Self) -> "Layer":
        """Both parts in one layer."""
        return Layer(
            f"{self.label}+{other.label}",
            self.slots + other.slots,
            self.borrowed + other.borrowed,
            self.head_dim or other.head_dim,
            self.notes + other.notes,
        )

    def reused(self) -> "Layer":
        """A layer that attends to this one's cache."""
        return Layer(f"shared {self.label}", (), self.slots, self.head_dim, (SHARED_NOTE,))


NO_CACHE = Layer("feed-forward")


def _tokens(name: str, heads: int, width: int, window: int | None, reads: int | None) -> Slot:
    growth = "window" if window else "token"
    return Slot.parse(
        {"name": name, "heads": heads, "width": width, "growth": growth}
        | {"limit": window, "reads": reads}
    )


def _fixed(name: str, heads: int, rows: int, width: int, float32: bool) -> Slot:
    return Slot.parse(
        {"name": name, "heads": heads, "width": width, "growth": "fixed"}
        | {"limit": rows, "float32": float32}
    )


def attention(
    kv_heads: int,
    head_dim: int,
    window: int | None = None,
    *,
    value_dim: int | None = None,
    key_is_value: bool = False,
    reads: int | None = None,
) -> Layer:
    slots = [_tokens("key", kv_heads, head_dim, window, reads)]
    label, notes = (f"window {window}", [WINDOW_NOTE]) if window else ("full", [])
    if key_is_value:
        label += " k=v"
        notes.append(KEY_IS_VALUE_NOTE)
    else:
        slots.append(_tokens("value", kv_heads, value_dim or head_dim, window, reads))
    return Layer(label, tuple(slots), head_dim=head_dim, notes=tuple(notes))


def latent(width: int, head_dim: int, window: int | None = None, reads: int | None = None) -> Layer:
    return Layer(
        f"mla window {window}" if window else "mla",
        (_tokens("latent", 1, width, window, reads),),
        head_dim=head_dim,
        notes=(LATENT_NOTE, WINDOW_NOTE) if window else (LATENT_NOTE,),
    )


def index(width: int) -> Layer:
    """The keys by which sparse attention picks its tokens."""
    return Layer("index", (_tokens("index", 1, width, None, None),))


def convolution(channels: int, kernel: int) -> Layer:
    slots = (_fixed("conv", 1, kernel - 1, channels, False),) if kernel > 1 else ()
    return Layer("conv", slots, notes=(CONV_NOTE,))


def recurrent(label: str, heads: int, rows: int, width: int, conv: Layer = NO_CACHE) -> Layer:
    """A matrix for each head, and the convolution in front of it."""
    state = _fixed("state", heads, rows, width, True)
    return Layer(label, (state, *conv.slots), notes=(STATE_NOTE, *conv.notes))
