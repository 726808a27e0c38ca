"""Loads the tokenizer that a suite names, from a file or the hub, or trains a new BPE."""

from collections.abc import Iterable
from pathlib import Path

from workers.data.files import read_blocks, read_object
from workers.data.hub import MissingFileError, model_file
from workers.data.source import NotHereError, Request
from workers.data.tokenizer import ByteTokenizer, Tokenizer, TrainedTokenizer
from workers.errors import InputError

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")  # They name the end token.
SETTINGS_FILES = (
    *CONFIG_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
# `transformers` builds a tokenizer from some of these where there is no tokenizer.json.
VOCABULARY_FILES = (
    *("vocab.json", "merges.txt", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
MODEL_TOKENIZER_FILES = (TOKENIZER_FILE, *SETTINGS_FILES, *VOCABULARY_FILES)
GPT2 = "openai-community/gpt2"
# With these, `plan` sizes the paper's models offline.
KNOWN_VOCABS = {GPT2: 50_257, "gpt2": 50_257}


def restore(description: str) -> Tokenizer:
    return TrainedTokenizer(description) if description else ByteTokenizer()


def special_token_in(path: Path, key: str = "eos_token") -> str | None:
    """Return the text of a special token that one of the `CONFIG_FILES` names."""
    token = read_object(path).get(key)
    token = token.get("content") if isinstance(token, dict) else token
    if not isinstance(token, str | None):
        raise InputError(f"{path}: {key} is {token!r:.40}; give the token's text")
    return token


def _named_end_token(model: str, request: Request) -> tuple[str | None, tuple[str, ...]]:
    """Return the end token that a model's configuration names, if any, and warnings."""
    for filename in CONFIG_FILES:
        try:
            path = model_file(model, filename, request)
        except MissingFileError:
            continue
        except (InputError, NotHereError):  # The hub is out of reach, or may not be asked.
            if filename == CONFIG_FILES[0]:  # Many models do not have the second file at all.
                note = f"{filename} of {model} is not downloaded, so its end token is guessed"
                return None, (note,)
            break
        if token := special_token_in(path):
            return token, ()
    return None, ()


def load_tokenizer(name: str, request: Request) -> tuple[Tokenizer, tuple[str, ...]]:
    """Return the tokenizer that a suite names, and warnings about it."""
    if name.lower() == "bytes":
        return ByteTokenizer(), ()
    model: str | None
    if (path := request.path(name)).is_file():
        model = str(path.parent.absolute()) if path.name == TOKENIZER_FILE else None
    else:
        model = GPT2 if name == "gpt2" and not path.exists() else name
        path = model_file(model, TOKENIZER_FILE, request)
    description = "".join(read_blocks(path, "utf-8"))
    end_token, notes = _named_end_token(model, request) if model else (None, ())
    try:
        tokenizer = TrainedTokenizer(description, end_token)
    except InputError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{path}: {error}; name a tokenizer.json of `tokenizers`") from None
    if tokenizer.lacks_end_token:
        notes = (f'the end token "{end_token}" is not in {path}, so another separator is used',)
    return tokenizer, notes


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """Train a byte-level BPE, which can encode any text."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return TrainedTokenizer(tokenizer.to_str())
