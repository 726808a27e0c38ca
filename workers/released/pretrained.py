"""Has `transformers` read a checkpoint, and `peft` its adapter. No pickle or remote code is run."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch

from workers.devices.hardware import is_out_of_memory
from workers.errors import InputError, located, require_extra
from workers.released.layout import short_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CONFIG_FILE = "config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# transformers would apply an adapter of the usual name by itself, without checking it.
STORED_ADAPTER_CONFIG = "lora.json"
_OTHER_SENSES = re.compile("vision|visual|image|audio|projector")


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the libraries' reports, which we check ourselves, and word their errors."""
    from transformers import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # A model's class may raise anything.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(
            f"transformers cannot load it as a causal language model ({cause:.300}); "
            "give the model's files as they were released"
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def without_weights(config: str) -> "PreTrainedModel":
    """Build the model of a config.json's text with its weights on the meta device."""
    from accelerate import init_empty_weights  # type: ignore[import-untyped]
    from transformers import AutoConfig, AutoModelForCausalLM

    with quietly(), TemporaryDirectory() as folder, init_empty_weights():
        Path(folder, CONFIG_FILE).write_text(config, "utf-8")
        parsed = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model: PreTrainedModel = AutoModelForCausalLM.from_config(parsed, trust_remote_code=False)
    model.tie_weights()
    return model


def _require_match(report: Mapping[str, Any], config: str) -> None:
    """Refuse tensors that do not match the config. The libraries would draw them at random."""
    way_out = f"give the {config} and the weights of one model"
    if mismatched := report.get("mismatched_keys"):
        name, found, shape = min(mismatched)
        raise InputError(f"{name} is {(*found,)}, but {config} implies {(*shape,)}; {way_out}")
    if missing := report["missing_keys"]:
        name = short_name(min(missing))
        raise InputError(f"its weights lack {name}, which {config} implies; {way_out}")
    extra = filter(None, map(short_name, sorted(report["unexpected_keys"])))
    if name := next((name for name in extra if not _OTHER_SENSES.search(name)), None):
        raise InputError(f"its weights have {name}, which {config} does not imply; {way_out}")


def _with_adapter(model: "PreTrainedModel", folder: Path) -> "PreTrainedModel":
    peft = require_extra("peft", "adapters")
    config = peft.PeftConfig.from_peft_type(
        **peft.PeftConfig.from_json_file(folder / STORED_ADAPTER_CONFIG)
    )
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = peft.PeftModel(model, config)
    changed = ends != (model.get_input_embeddings(), model.get_output_embeddings())
    if changed and ends[0].weight is ends[1].weight:
        raise InputError(
            "it changes the embedding or the output layer, which the model ties; untie them, "
            "merge it with `merge_and_unload` of peft, and name the merged model"
        )
    report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    _require_match(report._asdict(), ADAPTER_CONFIG)
    merged: PreTrainedModel = adapted.merge_and_unload()
    return merged


def read_pretrained(folder: Path, dtype: torch.dtype, **placing: Any) -> "PreTrainedModel":
    """Load a folder that `prepare_weights` has filled, with its adapter merged into the weights."""
    from transformers import AutoModelForCausalLM

    with quietly():
        found: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # These are code from the hub too.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **placing,
        )
    model, report = found
    _require_match(report, CONFIG_FILE)
    if (folder / ADAPTER_WEIGHTS).exists():
        with located("its adapter"), quietly():
            model = _with_adapter(model, folder)
    loaded: PreTrainedModel = model.eval().requires_grad_(False)
    return loaded
