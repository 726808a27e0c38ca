"""What each kind of layer caches, described with the same slots as our own mixers use."""

from workers.spec.cache import Slot
from workers.spec.layer_plan import LayerPlan

WINDOW_NOTE = (
    "A window layer is counted with min(context, window) tokens. An engine that gives all layers "
    "one cache length keeps the whole context; transformers keeps one token less than we count."
)
KEY_IS_VALUE_NOTE = "A K=V layer is counted with one tensor; transformers keeps two."
LATENT_NOTE = (
    "An MLA layer is counted with its latent and its rotary key. An engine that expands them keeps "
    "a key and a value for every head, which is many times more."
)
STATE_NOTE = (
    "Recurrent state is counted in float32. Engines that cache prefixes or use speculative "
    "decoding keep several copies of it."
)
CONV_NOTE = "A convolution is counted with kernel - 1 columns; transformers mostly keeps one more."
SHARED_NOTE = (
    "A layer that reuses another layer's cache adds nothing. An engine without such sharing keeps "
    "a copy for each layer."
)


NO_CACHE = LayerPlan("feed-forward")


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
) -> LayerPlan:
    slots = [_tokens("key", kv_heads, head_dim, window, reads)]
    label, notes = (f"window {window}", [WINDOW_NOTE]) if window else ("full", [])
    if key_is_value:
        label += " k=v"
        notes.append(KEY_IS_VALUE_NOTE)
    else:
        slots.append(_tokens("value", kv_heads, value_dim or head_dim, window, reads))
    return LayerPlan(label, tuple(slots), head_dim=head_dim, notes=tuple(notes))


def latent(
    rank: int, rope_dim: int, head_dim: int, window: int | None = None, reads: int | None = None
) -> LayerPlan:
    return LayerPlan(
        f"mla window {window}" if window else "mla",
        (_tokens("latent", 1, rank + rope_dim, window, reads),),
        head_dim=head_dim,
        notes=(LATENT_NOTE, WINDOW_NOTE) if window else (LATENT_NOTE,),
        rope_dim=rope_dim,
    )


def index(width: int) -> LayerPlan:
    """Return the indexer's keys, with which sparse attention selects its tokens."""
    return LayerPlan("index", (_tokens("index", 1, width, None, None),))


def convolution(channels: int, kernel: int) -> LayerPlan:
    slots = (_fixed("conv", 1, kernel - 1, channels, False),) if kernel > 1 else ()
    return LayerPlan("conv", slots, notes=(CONV_NOTE,))


def recurrent(
    label: str, heads: int, rows: int, width: int, conv: LayerPlan = NO_CACHE
) -> LayerPlan:
    """Return a layer with a state matrix for each head, and the convolution before it."""
    state = _fixed("state", heads, rows, width, True)
    return LayerPlan(label, (state, *conv.slots), notes=(STATE_NOTE, *conv.notes))


def mamba2(heads: int, head_dim: int, groups: int, state_dim: int, kernel: int) -> LayerPlan:
    conv = convolution(heads * head_dim + 2 * groups * state_dim, kernel)
    return recurrent("mamba2", heads, state_dim, head_dim, conv)
