"""A tokenizer as a finished model uses it, to read a prompt and to write text."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Self

from workers.data.arrays import Arrays
from workers.data.chat import ChatTemplate
from workers.data.tokenizer import ByteTokenizer, Tokenizer, TrainedTokenizer
from workers.spec.base import Spec

ARRAY = "model_tokenizer"  # its name among a task's prepared arrays


class ModelTokenizer(Spec):
    """It is plain data, so that it can be stored with a model's weights."""

    description: str
    """The content of a tokenizer.json, or nothing for plain bytes."""
    separator: int
    start: int
    """The token from which a text's first token is predicted."""
    stops: tuple[int, ...] = ()
    """The tokens that end a generated text, beside the separator."""
    generation_stops: tuple[int, ...] = ()
    """Those of `stops` that only the model's generation_config.json names."""
    special_tokens: bool = False
    """Whether a prompt gets the tokenizer's start token, and may spell out special tokens.

    A released model expects that. One that we trained has seen plain text only.
    """
    published: str = ""
    """A released model's tokenizer.json, from which `transformers` made `description`."""
    rows: int = 0
    """The size of a released model's embedding. Its tokenizer may have more tokens."""
    chat: ChatTemplate | None = None
    splits: bool = False
    """Whether a released model's tokenizer reads the special tokens in a text as plain text."""
    _labels: ClassVar[tuple[str, ...]] = ("generation_stops",)

    @classmethod
    def of_trained(cls, tokenizer: Tokenizer, start: int) -> Self:
        return cls(description=tokenizer.description, separator=tokenizer.separator, start=start)

    @classmethod
    def of_arrays(cls, arrays: Arrays) -> Self:
        return cls.model_validate_json(arrays[ARRAY].tobytes())

    @cached_property
    def plain(self) -> Tokenizer:
        """The tokenizer of a corpus, which adds no token."""
        if not self.description:
            return ByteTokenizer()
        rows = (self.rows or 2**32) if self.special_tokens else 0
        return TrainedTokenizer(self.description, self.separator, rows, self.splits)

    @cached_property
    def as_published(self) -> Self:
        """What names the tokenizer in a job's id, whichever version of `transformers` read it.

        The id also covers the tokens themselves.
        """
        if not self.rows:
            return self
        return self.replace(
            description=self.published or self.description,
            published="",
            rows=0,
            chat=None,
            splits=False,
        )

    @property
    def prefix(self) -> list[int]:
        """The tokens that the model expects before a text. Most often one start token, or none."""
        own = self.plain
        return own.prefix if self.special_tokens and isinstance(own, TrainedTokenizer) else []

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encode a prompt. It goes on, so it gets no end token, even if the tokenizer adds one."""
        tokens: list[int] = self.plain.encode([text])[0].tolist()
        # A text that spells out the start token must not get a second one.
        if not add_special_tokens or tokens[: len(self.prefix)] == self.prefix:
            return tokens
        return self.prefix + tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self.plain.decode(tokens)

    def spelled_out(self, tokens: Sequence[int]) -> str:
        """Decode tokens with the special ones among them, which `decode` leaves out."""
        return self.plain.decode(tokens, skip_special=False)

    def special_texts(self) -> list[str]:
        """Return the texts of the special tokens that do not end a generation by themselves."""
        ends = self.separator, *self.stops
        return [text for token, text in self.plain.special.items() if token not in ends]

    def __repr__(self) -> str:
        return f"ModelTokenizer(vocab={self.plain.vocab})"
