"""A tokenizer as a finished model uses it, to read a prompt and to write text."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

from workers.data.arrays import Arrays
from workers.data.tokenizer import ByteTokenizer, Tokenizer, TrainedTokenizer
from workers.errors import require_extra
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
    _labels: ClassVar[tuple[str, ...]] = ("generation_stops",)

    @classmethod
    def of_trained(cls, tokenizer: Tokenizer, start: int) -> Self:
        return cls(description=tokenizer.description, separator=tokenizer.separator, start=start)

    @classmethod
    def of_arrays(cls, arrays: Arrays) -> Self:
        return cls.model_validate_json(arrays[ARRAY].tobytes())

    @cached_property
    def plain(self) -> Tokenizer:
        """The tokenizer of a corpus, which adds no token and reads all text as plain text."""
        if not self.description:
            return ByteTokenizer()
        return TrainedTokenizer(self.description, self.separator)

    @cached_property
    def _with_special_tokens(self) -> Any:
        tokenizer = require_extra("tokenizers", "text").Tokenizer.from_str(self.description)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not self.special_tokens:
            return list(self.plain.encode([text])[0].tolist())
        tokens = self._with_special_tokens.encode(text, add_special_tokens=add_special_tokens).ids
        # A text that spells out the start token must not get a second one.
        doubled = add_special_tokens and tokens[:2] == [self.start] * 2
        return self.encode(text, add_special_tokens=False) if doubled else list(tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.plain.decode(tokens)

    def spelled_out(self, tokens: Sequence[int]) -> str:
        """Decode tokens with the special ones among them, which `decode` leaves out."""
        if not self.description:
            return self.decode(tokens)
        return str(self._with_special_tokens.decode(tokens, skip_special_tokens=False))

    def special_texts(self) -> list[str]:
        """Return the texts of the special tokens that do not end a generation by themselves."""
        added = self._with_special_tokens.get_added_tokens_decoder() if self.description else {}
        ends = self.separator, *self.stops
        return [each.content for token, each in added.items() if each.special and token not in ends]

    def __repr__(self) -> str:
        return f"ModelTokenizer(vocab={self.plain.vocab})"
