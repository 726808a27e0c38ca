"""Settings of latent attention (MLA), and of DeepSeek Sparse Attention on top of it."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field

from workers.errors import InputError
from workers.spec.base import Size
from workers.spec.cache import Slot
from workers.spec.mixer import MixerSpec
from workers.spec.shape import Shape

if TYPE_CHECKING:
    from workers.mixers.base import Mixer

# The default of a size that `sized` fills in from the scale. A user cannot write 0.
FROM_SCALE = 0


class LatentSettings(MixerSpec):
    latent: Size = FROM_SCALE
    rope_dim: Size = FROM_SCALE
    query_rank: Size | None = None
    gate: bool = False
    free_setting = "latent"

    def sized(self, shape: Shape) -> Self:
        if self.rope_dim % 2:
            raise InputError(f"rope_dim is {self.rope_dim}, but RoPE rotates pairs; make it even")
        return self.replace(
            latent=self.latent or max(1, shape.width // 4),
            rope_dim=self.rope_dim or 2 * max(1, shape.head_dim // 4),
        )

    def slots(self, shape: Shape) -> tuple[Slot, ...]:
        return (Slot(name="latent", width=self.latent + self.rope_dim),)

    def mixing_macs(self, shape: Shape, context: int) -> int:
        return shape.heads * (2 * shape.head_dim + self.rope_dim) * context

    def decode_macs(self, shape: Shape, context: int) -> int:
        return shape.heads * (2 * self.latent + self.rope_dim) * context


class LatentSpec(LatentSettings):
    kind: Literal["mla"] = "mla"

    def unsuited(self, encoder: bool) -> str | None:
        return None

    def build(self, shape: Shape, layer: int) -> "Mixer":
        from workers.mixers.latent import LatentAttention

        return LatentAttention(self, shape)


class SparseSpec(LatentSettings):
    kind: Literal["dsa"] = "dsa"
    top_k: Size = FROM_SCALE
    index_heads: Size = FROM_SCALE
    index_dim: Size = FROM_SCALE
    dense_warmup: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The share of the training steps in which attention is dense while the indexer learns."""

    def sized(self, shape: Shape) -> Self:
        spec = super().sized(shape)
        index_dim = self.index_dim or max(spec.rope_dim, shape.head_dim // 2)
        if index_dim < spec.rope_dim:
            raise InputError(
                f"index_dim is {index_dim}, but the indexer rotates rope_dim = {spec.rope_dim} "
                "dimensions; raise index_dim or lower rope_dim"
            )
        return spec.replace(
            top_k=self.top_k or max(1, shape.context // 4),
            index_heads=self.index_heads or max(2, shape.heads // 2),
            index_dim=index_dim,
        )

    def slots(self, shape: Shape) -> tuple[Slot, ...]:
        (latent,) = super().slots(shape)
        return latent.replace(reads=self.top_k), Slot(name="index", width=self.index_dim)

    def _index_macs(self, context: int) -> int:
        return self.index_heads * (self.index_dim + 1) * context

    def mixing_macs(self, shape: Shape, context: int) -> int:
        return super().mixing_macs(shape, min(context, self.top_k)) + self._index_macs(context)

    def decode_macs(self, shape: Shape, context: int) -> int:
        return super().decode_macs(shape, min(context, self.top_k)) + self._index_macs(context)

    def build(self, shape: Shape, layer: int) -> "Mixer":
        from workers.mixers.sparse import SparseAttention

        return SparseAttention(self, shape)
