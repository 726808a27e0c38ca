"""The two kinds of tokenizer: plain bytes, and those of the `tokenizers` library."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from workers.errors import InputError
from workers.spec.base import digest
from workers.spec.data import BYTES_VOCAB

USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class Tokenizer(Protocol):
    name: str
    """Identifies the tokenizer by its content. It is part of a job's id."""
    description: str
    """The text from which `restore` rebuilds the tokenizer, to decode with it."""
    vocab: int
    separator: int
    """The token that ends a document or a sentence."""
    special: dict[int, str]
    """The special tokens, with their texts."""

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]: ...

    def decode(self, tokens: Sequence[int], skip_special: bool = True) -> str: ...

    def is_lossy(self, texts: Sequence[str]) -> bool:
        """Return whether encoding and decoding changes any of the texts."""


class ByteTokenizer:
    name, description, vocab = "bytes", "", BYTES_VOCAB
    separator = 0xFF  # UTF-8 never uses this byte.

    def __init__(self) -> None:
        self.special: dict[int, str] = {}

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: Sequence[int], skip_special: bool = True) -> str:
        return bytes(token for token in tokens if token < self.vocab).decode(errors="replace")

    def is_lossy(self, texts: Sequence[str]) -> bool:
        return False


class TrainedTokenizer:
    """A tokenizer of the `tokenizers` library, set up to be deterministic.

    `rows` is the size of a released model's embedding. For such a model, "</s>" in a text is that
    token, unless its tokenizer `splits` special tokens. For one that we train, it is plain text.
    """

    def __init__(
        self,
        description: str,
        end_token: str | int | None = None,
        rows: int = 0,
        splits: bool = False,
    ) -> None:
        import tokenizers

        self.description, self.rows = description, rows
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(description)
        # A file may ask to truncate or pad each text, or to skip BPE merges at random.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if isinstance(tokenizer.model, tokenizers.models.BPE):
            tokenizer.model.dropout = None
        tokenizer.encode_special_tokens = splits or not rows
        added = tokenizer.get_added_tokens_decoder()
        self.special = {token: each.content for token, each in added.items() if each.special}
        size = max(tokenizer.get_vocab().values()) + 1
        usual = (tokenizer.token_to_id(token) for token in USUAL_END_TOKENS)
        default = next((token for token in usual if token is not None), size)
        named = tokenizer.token_to_id(end_token) if isinstance(end_token, str) else end_token
        self.lacks_end_token = bool(end_token) and named is None
        self.separator: int = default if named is None else named
        self.vocab: int = max(size, self.separator + 1)
        self.name = digest(description, *([] if self.separator == default else [self.separator]))

    @cached_property
    def prefix(self) -> list[int]:
        """The tokens that the tokenizer itself puts before a text."""
        probe = self._tokenizer.encode(self._tokenizer.id_to_token(self.vocab // 2) or "a")
        return list(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])

    def _encoded(self, encode: Any, texts: Sequence[str]) -> Any:
        try:
            encoded = encode(texts, add_special_tokens=False)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(
                f"tokenizer: it cannot encode the text ({error}); add its unknown token to its "
                "vocabulary, or use a byte-level tokenizer"
            ) from None
        if self.rows and self.vocab > self.rows:
            last = max((token for each in encoded for token in each.ids), default=0)
            if last >= self.rows:
                raise InputError(
                    f"the text has the token {self._tokenizer.id_to_token(last)!r}, which is "
                    f"number {last:,}, but the model's vocab_size is {self.rows:,}; take it out "
                    "of the text, or give the model its own tokenizer"
                )
        return encoded

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        encoded = self._encoded(self._tokenizer.encode_batch_fast, texts)
        return [np.array(each.ids, np.uint32) for each in encoded]

    def encode_with_offsets(self, text: str) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the tokens, and the first and the end character of each: [tokens, 2]."""
        (encoded,) = self._encoded(self._tokenizer.encode_batch, [text])
        return np.array(encoded.ids, np.uint32), np.array(encoded.offsets, int).reshape(-1, 2)

    def decode(self, tokens: Sequence[int], skip_special: bool = True) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special))

    def is_lossy(self, texts: Sequence[str]) -> bool:
        tokens = [ids.tolist() for ids in self.encode(texts)]
        decoded = self._tokenizer.decode_batch(tokens, skip_special_tokens=False)
        # Many tokenizers add a space before each text, which loses nothing.
        return [text.strip() for text in decoded] != [text.strip() for text in texts]


def token_dtype(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.min_scalar_type(tokenizer.vocab - 1)
