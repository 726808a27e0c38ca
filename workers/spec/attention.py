"""Settings of softmax attention: head sharing, shared projections, a window and a gate."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field

from workers.errors import InputError
from workers.spec.base import Size
from workers.spec.cache import Slot
from workers.spec.mixer import MixerSpec, require_divisor
from workers.spec.shape import Shape

if TYPE_CHECKING:
    from workers.mixers.base import Mixer

Share = Literal["kv", "qk", "qkv"]


def own_projections(share: Share | None) -> tuple[str, ...]:
    """Return the projections that have weights. A shared projection is called "key"."""
    return {
        None: ("query", "key", "value"),
        "kv": ("query", "key"),
        "qk": ("key", "value"),
        "qkv": ("key",),
    }[share]


def require_room_for_sinks(sinks: int | None, window: int | None) -> None:
    if sinks and not window:
        raise InputError(
            "sinks: they are the first tokens, which stay while others are dropped or packed; "
            "add `window`, `keep` or a format"
        )
    if sinks and window and sinks >= window:
        raise InputError(
            f"sinks: {sinks} leave no room in a window of {window}, toward which they count; "
            "lower sinks or raise window"
        )


def token_slot(name: str, heads: int, width: int, window: int | None, sinks: int | None) -> Slot:
    """Return a slot with a row for every token, or for every token of a window."""
    return Slot(
        name=name,
        heads=heads,
        width=width,
        growth="window" if window else "token",
        limit=window,
        sinks=sinks or 0,
    )


class AttentionSpec(MixerSpec):
    kind: Literal["attention"] = "attention"
    kv_heads: Size | None = None
    share: Share | None = None
    window: Size | None = None
    gate: bool = False
    qk_norm: bool = False
    rope_fraction: Annotated[float, Field(ge=0, le=1)] = 1.0
    unrotated_value: bool = False
    """Whether K=V caches its tensor before RoPE, and so rotates the keys at every read."""
    plus: bool = False
    relative: bool = False
    channels: Size | None = None
    """The channels of the + term's table. If it is None, the task's default is used."""
    sinks: Size | None = None
    """How many of the window's rows stay with the first tokens."""
    rank: Size | Literal["half"] | None = None
    """The width of a cached projection of the keys and values, from which they are rebuilt."""
    layers_back: Size | None = None
    """How many layers before this one lies the layer whose keys and values it uses."""

    def kv_width(self, shape: Shape) -> int:
        return (self.kv_heads or shape.heads) * shape.head_dim

    @property
    def key_is_value(self) -> bool:
        return "value" not in own_projections(self.share)

    def rope_width(self, shape: Shape) -> int:
        return 2 * int(shape.head_dim * self.rope_fraction / 2) if shape.rotary else 0

    def unsuited(self, encoder: bool) -> str | None:
        if self.plus and not encoder:
            return "the + term is defined for non-causal tasks only"
        of_cache = {"a window": self.window, "unrotated_value": self.unrotated_value}
        of_cache |= {"low-rank": bool(self.rank), "cross-layer sharing": self.layers_back}
        if encoder and (key := next(filter(of_cache.get, of_cache), None)):
            return f"{key} concerns the cache, and an encoder has none"
        return None

    def crossed(self) -> Self:
        """Return this variant's form for cross-attention, where Q and K cannot be shared."""
        return self.replace(share="kv" if self.key_is_value else None, rope_fraction=0.0)

    def sized(self, shape: Shape) -> Self:
        if not self.plus and (self.relative or self.channels):
            raise InputError("relative and channels are settings of the + term; add plus: true")
        kv_heads = self.kv_heads or shape.heads
        require_divisor("kv_heads", kv_heads, shape.heads)
        if "query" not in own_projections(self.share) and kv_heads != shape.heads:
            raise InputError(
                f"share: {self.share} uses each head's key as its query, so it needs all "
                f"{shape.heads} key heads, not {kv_heads}; drop kv_heads or use share: kv"
            )
        if self.unrotated_value and not (self.key_is_value and self.rope_width(shape)):
            raise InputError(
                "unrotated_value applies only where a rotated key is also the value; "
                "drop it, or use share: kv in style llama"
            )
        if shape.rotary and self.rope_fraction and not self.rope_width(shape):
            raise InputError(
                f"rope_fraction {self.rope_fraction} of {shape.head_dim} dimensions is less than "
                "the one pair that RoPE needs; raise rope_fraction or head_dim"
            )
        require_room_for_sinks(self.sinks, self.window)
        if self.layers_back and "query" not in own_projections(self.share):
            raise InputError("a layer that borrows its keys needs queries of its own; drop `share`")
        # Equal models must have equal specs, or they would be trained twice.
        return self.replace(
            kv_heads=None if kv_heads == shape.heads else kv_heads,
            rope_fraction=self.rope_fraction if shape.rotary else 1.0,
            rank=self._sized_rank(shape),
        )

    def _sized_rank(self, shape: Shape) -> int | None:
        full = 2 * self.kv_width(shape)
        rank = full // 2 if self.rank == "half" else self.rank
        if rank and (self.share or self.gate or self.layers_back):
            raise InputError("rank: low-rank takes no `share`, `gate` or `cla`; drop one of them")
        if rank and rank > full:
            raise InputError(
                f"rank is {rank}, but the keys and values have only {full} numbers; lower it"
            )
        return rank

    def slots(self, shape: Shape) -> tuple[Slot, ...]:
        if self.rank:
            return (token_slot("latent", 1, int(self.rank), self.window, self.sinks),)
        sizes = self.kv_heads or shape.heads, shape.head_dim, self.window, self.sinks
        return tuple(
            token_slot(name, *sizes).replace(layers_back=self.layers_back or 0)
            for name in own_projections(self.share)
            if name != "query"
        )

    def mixing_macs(self, shape: Shape, context: int) -> int:
        return 2 * shape.heads * shape.head_dim * min(context, self.window or context)

    def decode_macs(self, shape: Shape, context: int) -> int:
        if not self.rank:
            return self.mixing_macs(shape, context)
        rank = int(self.rank)  # every key is rebuilt, and the heads sum latents in place of values
        each_row = rank * self.kv_width(shape) + shape.heads * (shape.head_dim + rank)
        return each_row * min(context, self.window or context)

    def build(self, shape: Shape, layer: int) -> "Mixer":
        from workers.mixers.attention import Attention
        from workers.mixers.low_rank import LowRankAttention

        return (LowRankAttention if self.rank else Attention)(self, shape)
