"""What a model keeps between decode steps, declared as plain data."""

import json
from collections.abc import Callable, Iterator
from string import ascii_lowercase
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from workers.cache.eviction import Eviction, rule_named
from workers.cache.formats import CacheFormat, KeyOrder, format_named
from workers.errors import InputError
from workers.spec.base import Size, Spec

PUBLISHED_ELEMENT_BYTES = 2  # papers and model cards quote 16-bit caches
EXACT_BYTES = 2  # of each number of a recent token or a sink
STATE_BYTES = 4  # of a kept row's position, and of each number of a rule's state

SlotDtype = Literal[
    "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
]


class Budget(Spec):
    """How many rows each head keeps. Rows are evicted after each block of `every` tokens."""

    keep: Size
    every: Size
    sinks: int
    """How many of the first tokens are never evicted."""
    spare: int
    """How many of the newest tokens are never evicted."""
    settings: str = "{}"
    """The rule's settings, as JSON."""
    rule: str = ""
    """A slot's budget names its rule and that rule's state, since a store's readers run no rule."""
    row_state: int = 0
    head_state: int = 0

    @property
    def compresses(self) -> bool:
        """Whether a block is too long to fit in the budget, and is held beside it until it ends."""
        return self.every >= self.keep

    @property
    def survivors(self) -> int:
        """How many rows an eviction leaves."""
        return self.keep if self.compresses else self.keep - self.every

    def peak(self, context: int) -> int:
        """Return the most rows that a head holds on the way to `context` tokens."""
        if not self.compresses:
            return min(context, self.keep)
        if context <= self.every:
            return context
        return max(self.every, self.keep + min(self.every, context - self.every))

    def seen(self, context: int) -> int:
        """Return the rows that the step of the last of `context` tokens reads, at most."""
        if self.compresses and context > self.every:
            return self.keep + (context - 1) % self.every + 1
        return self.peak(context)

    def eviction(self) -> Eviction:
        return rule_named(self.rule).with_settings(json.loads(self.settings))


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
    format: str | None = None
    """How its rows are packed. The variant's key `cache` sets this, and not the mixer."""
    plugin_bytes: Size | None = None
    """The bytes of a head's row in a plug-in's format, since a store's readers run no plug-in."""
    recent: int = 0
    """How many of its newest rows are in 16 bits instead. The variant sets this too."""
    exact_sinks: int = 0
    """How many of its first rows are. They are stored for good, even where a window hides them."""
    budget: Budget | None = None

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
    def holds_tokens(self) -> bool:
        return self.growth in ("token", "window")

    @property
    def can_be_packed(self) -> bool:
        return self.holds_tokens and not self.own_dtype

    @property
    def is_tiered(self) -> bool:
        """Whether its tokens are stored in different ways: some exactly, and some not at all."""
        return bool(self.recent or self.exact_sinks or self.budget)

    @property
    def exact_rows(self) -> int:
        """The most rows that it holds in 16 bits. Without a format, it needs no such copies."""
        return self.recent + self.exact_sinks if self.format else 0

    @property
    def most_rows(self) -> int | None:
        """The rows at which it stops growing, if it does."""
        if self.budget:
            return self.budget.survivors + self.budget.every
        return self.limit and self.limit + max(0, self.exact_sinks - self.sinks)

    @property
    def settled_at(self) -> int:
        """A context beyond which each token adds the same bytes, which may be none."""
        if self.budget:
            return self.budget.keep + 2 * self.budget.every
        return self.most_rows or self.exact_rows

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
        """Return the most rows that it holds on the way to `context` tokens."""
        if self.budget:
            return self.budget.peak(context)
        if self.most_rows is None:
            return context
        return min(context, self.most_rows) if self.growth == "window" else self.most_rows

    def rows_kept(self, context: int) -> int:
        """Return the rows that a compression leaves, or else `rows`."""
        if self.budget and self.budget.compresses and context >= self.budget.every:
            return self.budget.keep
        return self.rows(context)

    def rows_read(self, context: int) -> int:
        held = self.budget.seen(context) if self.budget else self.rows(context)
        return min(held, self.reads or held)

    def row_bytes(self, element_bytes: int) -> int:
        if self.format:
            return self.heads * (
                self.plugin_bytes or format_named(self.format).row_bytes(self.width)
            )
        if dtype := self.own_dtype:  # the name ends in its bits
            element_bytes = int(dtype.lstrip(ascii_lowercase) or 8) // 8
        return self.heads * self.width * element_bytes

    def bytes_of(self, rows: int, element_bytes: int) -> int:
        """Return the bytes of so many rows, each in its tier."""
        exact = min(rows, self.exact_rows)
        exact_bytes = exact * self.heads * self.width * EXACT_BYTES
        return exact_bytes + (rows - exact) * self.row_bytes(element_bytes)


class CacheLayout(Spec):
    """The slots of every layer. Sizes are for one sequence."""

    layers: tuple[tuple[Slot, ...], ...]

    @property
    def slots(self) -> list[Slot]:
        """The slots that are stored, without those that a layer only reads."""
        return [slot for layer in self.layers for slot in layer if not slot.layers_back]

    def tiered(self) -> dict[int, list[Slot]]:
        """Return the slots for tokens of each layer that stores them in tiers."""
        return {
            number: [slot for slot in layer if slot.holds_tokens]
            for number, layer in enumerate(self.layers)
            if any(slot.is_tiered and not slot.layers_back for slot in layer)
        }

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
        """Return the most bytes that it holds on the way to `context` tokens."""
        return self._bytes(lambda slot: slot.rows(context), element_bytes)

    def kept_bytes(self, context: int, element_bytes: int = PUBLISHED_ELEMENT_BYTES) -> int:
        """Return the bytes that a compression of a whole prompt leaves, or else `stored_bytes`."""
        return self._bytes(lambda slot: slot.rows_kept(context), element_bytes)

    def _bytes(self, rows: Callable[[Slot], int], element_bytes: int) -> int:
        total = sum(slot.bytes_of(rows(slot), element_bytes) for slot in self.slots)
        for layer in self.layers:  # A layer's slots share their positions and their rule's state.
            slot = next((each for each in layer if each.budget and not each.layers_back), None)
            if slot and slot.budget:
                numbers = rows(slot) * (1 + slot.budget.row_state) + slot.budget.head_state
                total += slot.heads * numbers * STATE_BYTES
        return total

    def shared_bytes(self) -> int:
        """Return the bytes of the fitted formats' matrices, which all sequences share."""
        slots = (slot for slot in self.slots if slot.format and not slot.plugin_bytes)
        return sum(e.heads * format_named(e.format).shared_bytes(e.width) for e in slots)

    def read_bytes(self, context: int, element_bytes: int = PUBLISHED_ELEMENT_BYTES) -> int:
        """Return the bytes that one decode step must read."""
        slots = (slot for layer in self.layers for slot in layer)
        return sum(slot.bytes_of(slot.rows_read(context), element_bytes) for slot in slots)

    def state_bytes(self, element_bytes: int = PUBLISHED_ELEMENT_BYTES) -> int:
        """Return the bytes of fixed state, which is there before the first token."""
        return self.stored_bytes(0, element_bytes)

    def source_bytes(self, context: int, element_bytes: int = PUBLISHED_ELEMENT_BYTES) -> int:
        """Return the bytes that cross-attention computes once from the source."""
        slots = (slot for slot in self.slots if slot.growth == "source")
        return context * sum(slot.row_bytes(element_bytes) for slot in slots)

    def bytes_per_token(self, element_bytes: int = PUBLISHED_ELEMENT_BYTES) -> int:
        """Return the bytes that each further token adds, once windows and budgets are full."""
        slots = (slot for slot in self.slots if slot.growth == "token" and not slot.budget)
        return sum(slot.row_bytes(element_bytes) for slot in slots)
