"""The size and style of a model, apart from its mixers."""

import math
from typing import Annotated, Literal

from pydantic import Field

from workers.spec.base import Size, Spec

Style = Literal["llama", "gpt2"]
Depth = Annotated[Size, Field(le=1024)]


class Shape(Spec):
    layers: Depth
    width: Size
    heads: Size
    head_dim: Size
    ffn: Size
    context: Size
    vocab: Size
    style: Style

    @property
    def rotary(self) -> bool:
        return self.style == "llama"

    @property
    def bias(self) -> bool:
        return self.style != "llama"


def default_ffn(width: int, style: Style) -> int:
    """SwiGLU has three matrices, so 8/3 of the width costs what 4 times the width does with two."""
    return 64 * math.ceil(8 * width / 3 / 64) if style == "llama" else 4 * width
