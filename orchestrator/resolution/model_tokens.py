"""Has `transformers` read a released model's tokenizer and chat template."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from workers.data.chat import ChatTemplate
from workers.data.files import read_blocks, read_object, require_fetched
from workers.data.hub import MissingFileError, locate, model_file
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import NotHereError, Request
from workers.data.tokenizer import TrainedTokenizer
from workers.data.tokens import SETTINGS_FILES, TOKENIZER_FILE, VOCABULARY_FILES
from workers.errors import InputError, headline

GENERATION_FILE = "generation_config.json"
USUAL_FILES = ("tokenizer_config.json", "chat_template.jinja", GENERATION_FILE)
CONVERT = f"give the model a {TOKENIZER_FILE} that `AutoTokenizer` loads without remote code"


def _fetch(name: str, files: Sequence[str], request: Request) -> dict[str, Path]:
    """Return those of the files that the model has."""
    found = {}
    for file in files:
        try:
            found[file] = model_file(name, file, request)
        except MissingFileError:
            continue
        require_fetched(found[file])
    return found


def _fetch_settings(name: str, request: Request) -> tuple[dict[str, Path], tuple[str, ...]]:
    """Return the small files, which even `plan` fetches, and warnings."""
    found, lacking = dict[str, Path](), list[str]()
    for file in (*SETTINGS_FILES, GENERATION_FILE):
        try:
            found |= _fetch(name, [file], replace(request, offline=bool(lacking)))
        except (InputError, NotHereError):  # The files that it has may all be in the hub's cache.
            if request.path(name).is_dir():
                raise
            lacking.append(file)
    missed = ", ".join(file for file in lacking if file in USUAL_FILES)
    return found, (f"the hub is out of reach, so any {missed} is not used",) if missed else ()


def _load(name: str, request: Request, has_whole: bool) -> Any:
    """Load a tokenizer.json as it is, and leave other vocabularies to the family's class.

    Those classes replace the file's rules with their own: SmolLM2's would no longer split digits.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    loader: Any = PreTrainedTokenizerFast if has_whole else AutoTokenizer
    folder = request.path(name)
    location, revision = (str(folder), None) if folder.is_dir() else locate(name)
    options = {"revision": revision, "cache_dir": constants.HF_HUB_CACHE, "local_files_only": True}
    try:
        theirs = loader.from_pretrained(location, trust_remote_code=False, **options)
    except Exception as error:  # The library raises nothing narrower.
        cause = f"{type(error).__name__}: {headline(str(error))}"
        raise InputError(f"transformers cannot read its tokenizer ({cause}); {CONVERT}") from None
    if not hasattr(theirs, "backend_tokenizer"):
        raise InputError(f"its {type(theirs).__name__} runs only in Python; {CONVERT}")
    return theirs


def _chat_template(theirs: Any) -> ChatTemplate | None:
    named = theirs.chat_template
    templates = named if isinstance(named, dict) else {"default": named}
    if not templates.get("default"):
        return None
    tokens = {key: text for key, text in theirs.special_tokens_map.items() if isinstance(text, str)}
    return ChatTemplate(templates=tuple(templates.items()), special_tokens=tuple(tokens.items()))


def _generation_stops(path: Path | None) -> set[int]:
    ends = read_object(path).get("eos_token_id") if path else None
    tokens = ends if isinstance(ends, list) else [ends]
    if not all(isinstance(token, int | None) for token in tokens):
        raise InputError(f"{path}: eos_token_id is {ends!r:.40}; give a token's number or a list")
    return {token for token in tokens if token is not None}


def open_tokenizer(
    name: str, rows: int, end_tokens: Sequence[int], request: Request
) -> tuple[ModelTokenizer, tuple[str, ...]]:
    """Return the tokenizer of a model whose embedding has `rows`, and warnings.

    `end_tokens` are those of its config.json.
    """
    whole = _fetch(name, [TOKENIZER_FILE], request).get(TOKENIZER_FILE)
    if not (whole or _fetch(name, VOCABULARY_FILES, request)):
        raise InputError(f"it has no {TOKENIZER_FILE} and no other vocabulary; {CONVERT}")
    settings, notes = _fetch_settings(name, request)
    theirs = _load(name, request, bool(whole))
    description = theirs.backend_tokenizer.to_str()
    stops = [token for token in end_tokens if 0 <= token < rows]

    def first_known(*tokens: int | None) -> int:
        return next(token for token in tokens if token is not None and token < rows)

    plain = TrainedTokenizer(description, theirs.eos_token_id)
    separator = first_known(plain.separator, *stops, 0)
    further = tuple(sorted(_generation_stops(settings.get(GENERATION_FILE)) - {separator, *stops}))
    return ModelTokenizer(
        description=description,
        separator=separator,
        start=first_known(*plain.prefix, theirs.bos_token_id, separator),
        stops=tuple(token for token in stops if token != separator) + further,
        generation_stops=further,
        special_tokens=True,
        published="".join(read_blocks(whole, "utf-8")) if whole else "",
        rows=rows,
        chat=_chat_template(theirs),
        splits=theirs.split_special_tokens,
    ), notes
