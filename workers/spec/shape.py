"""The size and style of a model, apart from its mixers."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field

from workers.spec.base import Size, Spec
from workers.spec.rope import PLAIN_ROPE, Rope

Style = Literal["llama", "gpt2", "original"]
PositionCode = Literal["rotary", "learned", "sinusoidal", "none"]
BiasedLayers = Literal["qkv", "out", "ffn"]
Depth = Annotated[Size, Field(le=1024)]

Taps = Annotated[Size, Field(ge=2, le=16)]
RMS_EPSILON, LAYER_NORM_EPSILON = 1e-6, 1e-5
STYLE_POSITIONS: dict[Style, PositionCode] = {
    "llama": "rotary",
    "gpt2": "learned",
    "original": "sinusoidal",
}


class Shape(Spec):
    """A model's sizes and style, which are the same for every variant at a scale."""

    layers: Depth
    width: Size
    heads: Size
    head_dim: Size
    ffn: Size
    context: Size
    vocab: Size
    style: Style
    positions: PositionCode | None = None
    """The position code, if it is not the style's own. So equal models have equal specs."""
    convolution: Taps | None = None
    """The number of tokens that a causal convolution before each mixer spans."""

    # Only a released model sets the remaining fields.
    rope: Rope = PLAIN_ROPE
    norm_epsilon: float | None = None
    """The epsilon of every norm, if it is not the style's own."""
    tied: bool = True
    """Whether the output layer is the token embedding."""
    biases: tuple[BiasedLayers, ...] = ()
    """The layers that have a bias, in a style that otherwise has none."""
    table_rows: Size | None = None
    """The rows of the position table, if there are more than the context needs."""

    @property
    def position_code(self) -> PositionCode:
        return self.positions or STYLE_POSITIONS[self.style]

    @property
    def rotary(self) -> bool:
        return self.position_code == "rotary"

    @property
    def has_position_table(self) -> bool:
        return self.position_code in ("learned", "sinusoidal")

    @property
    def bias(self) -> bool:
        return self.style != "llama"

    def has_bias(self, layers: BiasedLayers) -> bool:
        return self.bias or layers in self.biases

    @property
    def epsilon(self) -> float:
        return self.norm_epsilon or (RMS_EPSILON if self.style == "llama" else LAYER_NORM_EPSILON)

    @property
    def attention_scale(self) -> float:
        return float(self.head_dim**-0.5 * self.rope.attention_factor**2)

    def with_positions(self, code: PositionCode | None) -> Self:
        return self.replace(positions=None if code == STYLE_POSITIONS[self.style] else code)


def default_ffn(width: int, style: Style) -> int:
    """Return the usual FFN width. SwiGLU has three matrices, not two, so it is narrower."""
    return 64 * math.ceil(8 * width / 3 / 64) if style == "llama" else 4 * width
