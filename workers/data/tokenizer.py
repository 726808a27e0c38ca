"""The two kinds of tokenizer: plain bytes, and those of the `tokenizers` library."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from workers.errors import InputError, require_extra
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

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def is_lossy(self, texts: Sequence[str]) -> bool:
        """Return whether encoding and decoding changes any of the texts."""


class ByteTokenizer:
    name, description, vocab = "bytes", "", BYTES_VOCAB
    separator = 0xFF  # UTF-8 never uses this byte.

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < self.vocab).decode(errors="replace")

    def is_lossy(self, texts: Sequence[str]) -> bool:
        return False


class TrainedTokenizer:
    """A tokenizer of the `tokenizers` library, set up to be deterministic."""

    def __init__(self, description: str, end_token: str | int | None = None) -> None:
        library = require_extra("tokenizers", "text")
        self.description = description
        self._tokenizer = tokenizer = library.Tokenizer.from_str(description)
        # A file may ask to truncate or pad each text, or to skip BPE merges at random.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if isinstance(tokenizer.model, library.models.BPE):
            tokenizer.model.dropout = None
        tokenizer.encode_special_tokens = True  # "</s>" in a text is plain text.
        size = max(tokenizer.get_vocab().values()) + 1
        usual = (tokenizer.token_to_id(token) for token in USUAL_END_TOKENS)
        default = next((token for token in usual if token is not None), size)
        named = tokenizer.token_to_id(end_token) if isinstance(end_token, str) else end_token
        self.lacks_end_token = bool(end_token) and named is None
        self.separator: int = default if named is None else named
        self.vocab: int = max(size, self.separator + 1)
        self.name = digest(description, *([] if self.separator == default else [self.separator]))

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        try:
            encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(
                f"tokenizer: it cannot encode the text ({error}); add its unknown token to its "
                "vocabulary, or use a byte-level tokenizer"
            ) from None
        return [np.array(each.ids, np.uint32) for each in encoded]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def is_lossy(self, texts: Sequence[str]) -> bool:
        tokens = [ids.tolist() for ids in self.encode(texts)]
        decoded = self._tokenizer.decode_batch(tokens, skip_special_tokens=False)
        # Many tokenizers add a space before each text, which loses nothing.
        return [text.strip() for text in decoded] != [text.strip() for text in texts]


def token_dtype(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.min_scalar_type(tokenizer.vocab - 1)
