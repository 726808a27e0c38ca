"""Finds a released model's files, identifies them, and copies them into the data cache.

From there they reach a cluster's nodes in the same way as a task's data.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from workers.data.arrays import Draft, Facts, Prepared
from workers.data.files import content_key, damaged_error, is_costly, read_object, require_fetched
from workers.data.hub import MissingFileError, hub_listing, model_file
from workers.data.model_tokenizer import ARRAY, ModelTokenizer
from workers.data.source import NotHereError, Request
from workers.errors import InputError
from workers.released.layout import OUTPUT_LAYER, links, short_name
from workers.released.pretrained import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG_FILE,
    STORED_ADAPTER_CONFIG,
    read_pretrained,
)
from workers.spec.base import digest
from workers.spec.model import ModelSpec

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}
_ADAPTER_LABELS = "base_model_name_or_path", "revision", "peft_version", "inference_mode"


def _no_weights_error(names: Sequence[str]) -> InputError:
    if pickle := next((name for name in names if name.endswith(PICKLES)), None):
        return InputError(
            f"its weights are only in a pickle ({pickle}), which could run code and is never "
            "loaded; convert it with `save_pretrained` of transformers, which writes safetensors"
        )
    if gguf := next((name for name in names if name.endswith(".gguf")), None):
        return InputError(f"{gguf} is a quantised GGUF file; name the model that it was made from")
    return InputError("it has no safetensors file of the usual name; fetch its weights")


def _first_of(names: Sequence[str], model: str, request: Request) -> Path:
    for name in names:
        with suppress(NotHereError, MissingFileError):
            return model_file(model, name, replace(request, offline=True))
    if (folder := request.path(model)).is_dir():
        raise _no_weights_error(sorted(path.name for path in folder.iterdir()))
    if request.offline:
        raise NotHereError
    listed = hub_listing(model)
    for name in names:
        if name in listed:
            request.announce("fetching its weights")
            return model_file(model, name, request)
    raise _no_weights_error(listed)


def _shard_names(index: Path) -> list[str]:
    require_fetched(index)
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        outside = [name for name in names if PurePosixPath(name).name != name]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged_error(index, "index", error) from None
    if outside:
        raise InputError(f"{index}: {outside[0]!r:.80} is not a file beside it; fix the index")
    return names


@dataclass(frozen=True)
class Checkpoint:
    """The folders or hub names that hold a model, and the LoRA adapter that is applied to it."""

    base: str
    adapter: str | None = None
    adapter_config: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def named(cls, name: str, request: Request) -> Self:
        """As in `transformers`, an adapter names its base unless its folder has a config.json."""
        try:
            path = model_file(name, ADAPTER_CONFIG, replace(request, offline=False))
        except MissingFileError:
            return cls(name)
        except InputError:  # The model's other files may all be in the hub's cache.
            return cls(name, notes=("the hub cannot be asked whether it has an adapter",))
        keys, folder = read_object(path), request.path(name).absolute()
        if (kind := keys.get("peft_type")) != "LORA":
            raise InputError(f"{path}: the adapter is {kind!r:.40}, and only LORA is applied")
        config = {key: value for key, value in keys.items() if key not in _ADAPTER_LABELS}
        if isinstance(modules := config.get("target_modules"), list):  # peft writes a set
            config["target_modules"] = sorted(modules, key=str)
        if (folder / CONFIG_FILE).exists():
            return cls(name, name, config)
        if not (base := keys.get("base_model_name_or_path")) or not isinstance(base, str):
            raise InputError(f"{path}: base_model_name_or_path: name the adapter's model here")
        # A relative path starts where the adapter was trained, which is usually a folder above it.
        places = (root / base for root in (*folder.parents, request.folder.absolute()))
        on_hub = f"{base}@{keys['revision']}" if keys.get("revision") else base
        return cls(str(next(filter(Path.is_dir, places), on_hub)), name, config)

    def files(self, request: Request) -> list[Path]:
        """Return the safetensors files with their index, if they have one, fetched if need be."""
        found = [_first_of((SINGLE_FILE, INDEX_FILE), self.base, request)]
        try:
            if found[0].name == INDEX_FILE:
                found += [model_file(self.base, name, request) for name in _shard_names(found[0])]
        except MissingFileError as error:
            missing = str(error).rpartition(";")[0]
            raise InputError(f"a shard is missing: {missing}; fetch the model again") from None
        if self.adapter:
            found.append(_first_of((ADAPTER_WEIGHTS,), self.adapter, request))
        return found


def _hashes(file: Path) -> dict[str, tuple[str, str]]:
    """Return the dtype and a hash of each tensor that was learned, by its short name."""
    try:
        with safe_open(file, "pt") as opened:
            names = opened.keys()
    except SafetensorError as error:
        raise damaged_error(file, "safetensors", error) from None
    found = {}
    for name in names:
        # The file is opened for each tensor, so that the pages of earlier ones leave the memory.
        with safe_open(file, "pt") as opened:
            tensor, dtype = opened.get_tensor(name), opened.get_slice(name).get_dtype()
        content = hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data)
        if short := short_name(name):
            found[short] = dtype, digest(tensor.shape, dtype, content.hexdigest())
    return found


def _write(files: Sequence[Path], texts: dict[str, str], draft: Draft) -> Facts:
    tensors: dict[str, tuple[str, str]] = {}
    for file in (file for file in files if file.name != INDEX_FILE):
        if repeated := (found := _hashes(file)).keys() & tensors.keys():
            raise InputError(f"{file} repeats the tensor {min(repeated)}; fetch the model again")
        tensors |= found
    dtypes = {name: dtype for name, (dtype, _) in tensors.items() if name.endswith("weight")}
    for name, dtype in dtypes.items():
        if dtype not in FLOAT_DTYPES and "quantization_config" not in texts[CONFIG_FILE]:
            raise InputError(
                f"it is quantised ({name} is {dtype}); name the model that it was made from"
            )
    for name, text in texts.items():
        draft.add_text(name, text)
    copies = [draft.add_file(file.name, file) for file in files]
    read_pretrained(copies[0].parent, torch.float32, device_map="meta")  # This only checks them.
    stored = {FLOAT_DTYPES.get(dtype, "float32") for dtype, _ in tensors.values() if "F" in dtype}
    exact = stored.pop() if len(stored) == 1 and STORED_ADAPTER_CONFIG not in texts else "float32"
    return {"tensors": {name: content for name, (_, content) in tensors.items()}, "dtype": exact}


def _fingerprint(hashes: dict[str, str], spec: ModelSpec, checkpoint: Checkpoint) -> str:
    if spec.hosted:
        return digest(hashes, checkpoint.adapter_config)
    embedding, *others = (link.theirs for link in links(spec))
    table = hashes.get(embedding) or hashes[OUTPUT_LAYER]  # A tied one may have either name.
    if spec.shape.tied and hashes.get(OUTPUT_LAYER, table) != table:
        raise InputError(
            f"config.json ties the output layer to the embedding, but {OUTPUT_LAYER} differs from "
            "it; set tie_word_embeddings to false if the model was trained that way"
        )
    if checkpoint.adapter:
        return digest(hashes, checkpoint.adapter_config)
    return digest([table, *(hashes[name] for name in others)])


def holds_weights(entry: Prepared, spec: ModelSpec, fingerprint: str) -> bool:
    """Return whether an entry of the data cache has these tensors of a model with no adapter."""
    if spec.hosted or CONFIG_FILE not in entry or STORED_ADAPTER_CONFIG in entry:
        return False
    try:
        return _fingerprint(entry.facts["tensors"], spec, Checkpoint("")) == fingerprint
    except (KeyError, InputError):  # It is another model.
        return False


def prepare_weights(
    checkpoint: Checkpoint,
    config: str,
    spec: ModelSpec,
    tokenizer: ModelTokenizer,
    request: Request,
) -> tuple[Prepared, str]:
    """Return a model's files in the data cache, and a fingerprint of its tensors and its adapter.

    The fingerprint depends neither on the model's name nor on how it is divided into files.
    """
    files = checkpoint.files(request)
    texts = {CONFIG_FILE: config, ARRAY: tokenizer.model_dump_json()}
    if checkpoint.adapter:
        texts[STORED_ADAPTER_CONFIG] = json.dumps(checkpoint.adapter_config)
    key = digest("checkpoint", content_key(files), texts)
    prepared = request.prepare(key, partial(_write, files, texts), is_costly(files))
    return prepared, _fingerprint(prepared.facts["tensors"], spec, checkpoint)
