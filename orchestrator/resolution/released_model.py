"""Opens the released model that a scale names: its config first, and only then its weights."""

from contextlib import suppress
from dataclasses import dataclass, replace

from orchestrator.resolution.model_tokens import open_tokenizer
from orchestrator.resolution.released_config import ReleasedConfig, read_config
from orchestrator.sizing.released import MAX_CONFIG_BYTES, parse_config
from workers.conversion.targets import weights_of
from workers.data.arrays import Prepared
from workers.data.files import reading, require_fetched
from workers.data.hub import MissingFileError, model_file
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import NotHereError, Request
from workers.data.tokens import (
    CONFIG_FILES,
    TOKENIZER_FILE,
)
from workers.errors import InputError, located
from workers.released.files import Checkpoint, prepare_weights
from workers.released.pretrained import CONFIG_FILE
from workers.spec.jobs import ReleasedWeights
from workers.spec.model import ModelSpec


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

    def needs_corpus(self, variant: ModelSpec) -> bool:
        """Return whether the variant is calibrated: converted, balanced or in a fitted format."""
        return self.needs_conversion(variant) or bool(variant.cache_layout().shared_bytes())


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


def _with_tokenizer(checkpoint: Checkpoint, request: Request) -> str:
    """Return the model that has the tokenizer. An adapter may bring its own."""
    for file in TOKENIZER_FILE, CONFIG_FILES[0]:
        with suppress(MissingFileError):
            if checkpoint.adapter and model_file(checkpoint.adapter, file, request):
                return checkpoint.adapter
    return checkpoint.base


def with_weights(model: ReleasedModel, request: Request) -> tuple[ReleasedModel, tuple[str, ...]]:
    """Add the model's tokenizer and weights, unless they are out of an offline request's reach."""
    try:
        config, checkpoint = model.config, model.checkpoint
        name, vocab = _with_tokenizer(checkpoint, request), config.model.shape.vocab
        tokenizer, notes = open_tokenizer(name, vocab, config.end_tokens, request)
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
