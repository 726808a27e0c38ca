"""Opens the released model that a scale names: its config first, and only then its weights."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace

from orchestrator.resolution.released_config import ReleasedConfig, read_config
from orchestrator.sizing.released import MAX_CONFIG_BYTES, parse_config
from workers.conversion.targets import weights_of
from workers.data.arrays import Prepared
from workers.data.files import read_object, reading, require_fetched
from workers.data.hub import MissingFileError, model_file
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import NotHereError, Request
from workers.data.tokenizer import TrainedTokenizer
from workers.data.tokens import (
    CONFIG_FILES,
    TOKENIZER_FILE,
    load_tokenizer,
    special_token_in,
)
from workers.errors import InputError, located
from workers.released.files import Checkpoint, prepare_weights
from workers.released.pretrained import CONFIG_FILE
from workers.spec.jobs import ReleasedWeights
from workers.spec.model import ModelSpec

GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class ReleasedModel:
    """The weights and the tokenizer are None while they have not been fetched."""

    name: str
    config: ReleasedConfig
    checkpoint: Checkpoint
    tokenizer: ModelTokenizer | None = None
    weights: ReleasedWeights | None = None
    files: Prepared | None = None

    def needs_conversion(self, variant: ModelSpec) -> bool:
        return weights_of(variant, self.config.model) != self.config.model


def open_config(name: str, context: int, request: Request, backend: str = "auto") -> ReleasedModel:
    """Read the model's config.json. It is so small that even `plan` fetches it."""
    if request.path(name).is_file():
        raise InputError("this is a file; name the folder that holds config.json and the weights")
    checkpoint = Checkpoint.named(name, request)
    path = model_file(checkpoint.base, CONFIG_FILE, replace(request, offline=False))
    require_fetched(path)
    with reading(path), path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    with located(CONFIG_FILE):
        return ReleasedModel(name, read_config(parse_config(content), context, backend), checkpoint)


def _start_token(name: str, description: str, request: Request) -> int | None:
    with suppress(MissingFileError, NotHereError):
        text = special_token_in(model_file(name, CONFIG_FILES[0], request), "bos_token")
        added = {
            each["content"]: each["id"] for each in json.loads(description).get("added_tokens", ())
        }
        return added.get(text)
    return None


def _generation_end_tokens(name: str, request: Request) -> tuple[list[int], tuple[str, ...]]:
    """Return the end tokens of generation_config.json, which even `plan` fetches, and warnings."""
    try:
        path = model_file(name, GENERATION_FILE, replace(request, offline=False))
    except MissingFileError:
        return [], ()
    except InputError:  # The model's other files may all be in the hub's cache.
        return [], (f"its {GENERATION_FILE} cannot be fetched, so its end tokens are not used",)
    ends = read_object(path).get("eos_token_id")
    tokens = ends if isinstance(ends, list) else [ends]
    if not all(isinstance(token, int | None) for token in tokens):
        raise InputError(f"{path}: eos_token_id is {ends!r:.40}; give a token's number or a list")
    return [token for token in tokens if token is not None], ()


def _tokenizer(model: ReleasedModel, request: Request) -> tuple[ModelTokenizer, tuple[str, ...]]:
    try:
        path = model_file(model.name, TOKENIZER_FILE, request)
    except MissingFileError:
        raise InputError(
            f"it has no {TOKENIZER_FILE}; write one with `AutoTokenizer.from_pretrained(...)"
            ".save_pretrained(FOLDER)` of transformers, in a folder with the model"
        ) from None
    require_fetched(path)
    plain, notes = load_tokenizer(
        model.name if not request.path(model.name).is_dir() else str(path.absolute()), request
    )
    vocab = model.config.model.shape.vocab
    stops = tuple(token for token in model.config.end_tokens if 0 <= token < vocab)
    if plain.separator >= vocab:  # the tokenizer names no end token
        plain = TrainedTokenizer(plain.description, stops[0] if stops else 0)
    if plain.vocab > vocab:
        raise InputError(
            f"its tokenizer has {plain.vocab:,} tokens, but vocab_size is {vocab:,}; "
            "give the model its own tokenizer"
        )
    start = _start_token(model.name, plain.description, request)
    ends, generation_notes = _generation_end_tokens(model.name, request)
    further = tuple(sorted(set(ends) - {plain.separator, *stops}))
    return ModelTokenizer(
        description=plain.description,
        separator=plain.separator,
        start=plain.separator if start is None else start,
        stops=tuple(token for token in stops if token != plain.separator) + further,
        generation_stops=further,
        special_tokens=True,
    ), notes + generation_notes


def _with_tokenizer(checkpoint: Checkpoint, request: Request) -> str:
    """Return the model that has the tokenizer. An adapter may bring its own."""
    with suppress(MissingFileError):
        if checkpoint.adapter and model_file(checkpoint.adapter, TOKENIZER_FILE, request):
            return checkpoint.adapter
    return checkpoint.base


def with_weights(model: ReleasedModel, request: Request) -> tuple[ReleasedModel, tuple[str, ...]]:
    """Add the model's tokenizer and weights, unless they are out of an offline request's reach."""
    try:
        config, checkpoint = model.config, model.checkpoint
        tokenizer, notes = _tokenizer(
            replace(model, name=_with_tokenizer(checkpoint, request)), request
        )
        files, fingerprint = prepare_weights(
            checkpoint, config.text, config.model, tokenizer, request
        )
    except NotHereError:
        return model, ()
    folder = request.path(model.name)
    location = str(folder.resolve()) if folder.is_dir() else model.name
    weights = ReleasedWeights(
        model=model.config.model, fingerprint=fingerprint, location=location, files=files.key
    )
    return replace(model, tokenizer=tokenizer, weights=weights, files=files), notes
