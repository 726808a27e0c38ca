"""What a model keeps between decode steps, declared as plain data."""

from collections.abc import Iterator
from string import ascii_lowercase
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, GetPydanticSchema, model_validator

from workers.cache.formats import FORMATS, CacheFormat, KeyOrder, format_named
from workers.errors import InputError
from workers.spec.base import Size, Spec

PUBLISHED_ELEMENT_BYTES = 2  # papers and model cards quote 16-bit caches

FormatName = Annotated[
    str,
    BeforeValidator(lambda name: format_named(name).name),
    GetPydanticSchema(get_pydantic_json_schema=lambda *_: {"enum": [*FORMATS], "type": "string"}),
]
"""The name of a format in the registry, as specs store it."""
SlotDtype = Literal[
    "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
]


class Slot(Spec):
    """One cached tensor of one layer, shaped [batch, heads, rows, width]."""

    name: str
    width: Size
    heads: Size = 1
    growth: Literal["token", "window", "fixed", "source"] = "token"
    """How many rows it has: one for every token, one for each of the last `limit` tokens, `limit`
    rows of state, or one for every token of a translator's source. Sizes assume that the source is
    as long as the context.
    """
    limit: Size | None = None
    reads: Size | None = None
    """The most rows that one decode step reads, if not all of them."""
    float32: bool = False
    """Whether it stays in float32 whatever the cache's dtype, as a sum over the context must."""
    dtype: SlotDtype | None = None
    """A type that it has whatever the cache's dtype or format."""
    sinks: Annotated[int, Field(ge=0)] = 0
    """How many of a window's `limit` rows keep the first tokens for good."""
    layers_back: Annotated[int, Field(ge=0)] = 0
    """If it is not 0, the layer only reads the slot of this name that an earlier layer stores."""
    format: FormatName | None = None
    """How its rows are packed. The variant's key `cache` sets this, and not the mixer."""
    block: Size | None = None
    """If what it keeps depends on the order of the tokens, the most that one pass may append."""

    @model_validator(mode="after")
    def _limit_matches_growth(self) -> Self:
        if (self.limit is None) != (self.growth in ("token", "source")):
            raise ValueError('give `limit` exactly when growth is "window" or "fixed"')
        if self.sinks and not (self.growth == "window" and self.sinks < (self.limit or 0)):
            raise ValueError('`sinks` needs growth "window", and a larger `limit`')
        return self

    @property
    def own_dtype(self) -> SlotDtype | None:
        return self.dtype or ("float32" if self.float32 else None)

    @property
    def can_be_packed(self) -> bool:
        return self.growth in ("token", "window") and not self.own_dtype

    @property
    def misfit(self) -> str | None:
        """Why its format cannot store its rows, if that is so."""
        multiple = format_named(self.format).width_multiple if self.format else 1
        if not self.width % multiple:
            return None
        needs = f"{self.format} needs rows of a multiple of {multiple} numbers"
        return f"{needs}, but each {self.name} has {self.width}"

    def form(self, order: KeyOrder) -> CacheFormat | None:
        """Return what packs its rows, for a backend that holds its keys in this order."""
        return format_named(self.format).for_slot(self.name, order) if self.format else None

    def rows(self, context: int) -> int:
        if self.limit is None:
            return context
        return min(context, self.limit) if self.growth == "window" else self.limit

    def rows_read(self, context: int) -> int:
        return min(self.rows(context), self.reads or self.rows(context))

    def row_bytes(self, element_bytes: int) -> int:
        if self.format:
            return self.heads * format_named(self.format).row_bytes(self.width)
        if dtype := self.own_dtype:  # the name ends in its bits
            element_bytes = int(dtype.lstrip(ascii_lowercase) or 8) // 8
        return self.heads * self.width * element_bytes


class CacheLayout(Spec):
    """The slots of every layer. Sizes are for one sequence."""

    layers: tuple[tuple[Slot, ...], ...]

    @property
    def slots(self) -> list[Slot]:
        """The slots that are stored, without those that a layer only reads."""
        return [slot for layer in self.layers for slot in layer if not slot.layers_back]

    def borrowings(self) -> Iterator[tuple[int, int, str]]:
        """Yield the reading layer, the storing layer and the name of each slot that is shared."""
        for layer, slots in enumerate(self.layers):
            for slot in slots:
                source = layer - slot.layers_back
                if source < 0 or slot.replace(layers_back=0) not in self.layers[source]:
                    raise InputError(
                        f'layer {layer} reads the slot "{slot.name}" of layer {source}, which '
                        "stores no such slot; put the layer that does before it"
                    )
                if source != layer:
                    yield layer, source, slot.name

    def stored_bytes(self, context: int, element_bytes: int = PUBLISHED_ELEMENT_BYTES) -> int:
        return sum(slot.rows(context) * slot.row_bytes(element_bytes) for slot in self.slots)

    def read_bytes(self, context: int, element_bytes: int = PUBLISHED_ELEMENT_BYTES) -> int:
        """Return the bytes that one decode step must read."""
        slots = (slot for layer in self.layers for slot in layer)
        return sum(slot.rows_read(context) * slot.row_bytes(element_bytes) for slot in slots)

    def state_bytes(self, element_bytes: int = PUBLISHED_ELEMENT_BYTES) -> int:
        """Return the bytes of fixed state, which is there before the first token."""
        return self.stored_bytes(0, element_bytes)

    def source_bytes(self, context: int, element_bytes: int = PUBLISHED_ELEMENT_BYTES) -> int:
        """Return the bytes that cross-attention computes once from the source."""
        slots = (slot for slot in self.slots if slot.growth == "source")
        return context * sum(slot.row_bytes(element_bytes) for slot in slots)

    def bytes_per_token(self, element_bytes: int = PUBLISHED_ELEMENT_BYTES) -> int:
        """Return the bytes that each further token adds, once every window is full."""
        return sum(slot.row_bytes(element_bytes) for slot in self.slots if slot.growth == "token")
