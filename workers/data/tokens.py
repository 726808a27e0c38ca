"""Tokenizers: bytes, a `tokenizer.json` from a file or the hub, or a BPE learnt from the data."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from workers.data.hub import model_file
from workers.data.source import Request
from workers.errors import InputError, require_extra
from workers.spec.base import digest
from workers.spec.data import BYTES_VOCAB

END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
GPT2 = "openai-community/gpt2"
KNOWN_VOCABS = {GPT2: 50_257, "gpt2": 50_257}  # so that `plan` can size the paper's models offline


class Tokenizer(Protocol):
    name: str
    """It identifies the tokenizer by content."""
    description: str
    """What `restore` takes."""
    vocab: int
    separator: int

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class Bytes:
    name, description, vocab = "bytes", "", BYTES_VOCAB
    separator = 0xFF  # UTF-8 never uses it

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < self.vocab).decode(errors="replace")


class Learnt:
    def __init__(self, description: str) -> None:
        self.name, self.description = digest(description), description
        tokenizer = require_extra("tokenizers", "text").Tokenizer.from_str(description)
        # A file may ask to cut or pad each text, and would read "</s>" in a text as a command.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        self._tokenizer = tokenizer
        size = max(tokenizer.get_vocab().values()) + 1
        ends = (tokenizer.token_to_id(token) for token in END_TOKENS)
        self.separator: int = next((end for end in ends if end is not None), size)
        self.vocab: int = max(size, self.separator + 1)

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, np.uint32) for each in encoded]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens))


def restore(description: str) -> Tokenizer:
    return Learnt(description) if description else Bytes()


def token_dtype(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.min_scalar_type(tokenizer.vocab - 1)


def load_tokenizer(name: str, request: Request) -> Tokenizer:
    if name.lower() == "bytes":
        return Bytes()
    path = request.path(name)
    if not path.is_file():
        path = model_file(
            GPT2 if name == "gpt2" and not path.exists() else name, "tokenizer.json", request
        )
    try:
        return Learnt(path.read_text("utf-8-sig"))
    except InputError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path}: {error}; name a tokenizer.json of `tokenizers`") from None


def learn_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """On bytes, so that any text can be encoded."""
    library = require_extra("tokenizers", "text")
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["</s>"],
        initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return Learnt(tokenizer.to_str())
