"""`qkvbench.Cache`, which gives a variant's cache to `generate` of `transformers`."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from orchestrator.models.data_cache import released_files
from orchestrator.models.loading import StoredModel
from orchestrator.models.saving import save_run
from orchestrator.resolution.plugins import allow_stored, load_catalogue
from orchestrator.resolution.released_config import read_config
from orchestrator.sizing.variants import typed_variant
from qkvbench.api import Location, _db, _storage
from qkvbench.output.formats import say
from workers.backends.generation import GenerationCache
from workers.backends.transformers import TransformersBackend
from workers.cache.formats.base import Matrices
from workers.conversion.balance import stored_dtype
from workers.conversion.targets import released_variant
from workers.data.paths import expand_home
from workers.devices.hardware import local_hardware
from workers.errors import InputError, located
from workers.released.pretrained import read_pretrained
from workers.spec.applying import plan_released_layers
from workers.spec.cache import CacheLayout
from workers.spec.released_layers import LONGEST_DEFAULT_CONTEXT, own_layers
from workers.spec.variants import Catalogue
from workers.weights.building import ModelBuilder

COMPARED_NUMBERS = 4096  # of each tensor. Further training changes nearly all of them.
SAVE = "write them with `qkvbench save RUN_ID FOLDER`, load that folder, and give that run as run="


class Cache(GenerationCache):
    """A cache for `model.generate(..., past_key_values=cache)` that holds a variant's bytes.

    `variant` is written as in a suite: a name, a mapping or its YAML text. `run` is the id of a run
    of this model. It brings the matrices of a fitted format, and its own variant if none is given.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        variant: str | Mapping[str, object] | None = None,
        *,
        run: str | None = None,
        db: Location | None = None,
        storage: Location | None = None,
        plugins: Location | Iterable[Location] = (),
        trust_code: bool = False,
    ) -> None:
        _require_usable(model)
        layout, matrices, self._fitted_for = None, None, 0
        if variant is not None:
            paths = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
            files = (expand_home(os.fspath(each)) for each in paths)
            layout = _layout(model, variant, load_catalogue(files))
        if run is not None:
            stored = StoredModel.find(run, _db(db), say)
            with located(f"run {stored.row.id}"):
                allow_stored(stored.job.model, trust_code)
                matrices = _matrices(model, stored, _storage(storage))
            layout = layout or stored.job.model.cache_layout()
            if stored.job.calibration and layout.shared_bytes():
                self._fitted_for = stored.job.calibration.context
        if layout is None:
            raise InputError('give a variant, such as "q8_0", or the id of a run as run=')
        if layout.shared_bytes() and not matrices:
            raise InputError(
                "a fitted format needs calibration; score one with `qkvbench shrink`, or in a "
                "suite whose task has a `corpus`, and give the id of that run as run="
            )
        super().__init__(TransformersBackend(model, layout, matrices))

    def read(self, *args: Any, **kwargs: Any) -> Tensor:
        logits = super().read(*args, **kwargs)
        if self._fitted_for and self.get_seq_length() > self._fitted_for:
            warnings.warn(
                f"the cache's format was fitted for {self._fitted_for:,} tokens, and may lose more "
                "beyond them; take a run with a longer context",
                stacklevel=1,
            )
            self._fitted_for = 0
        return logits


def _require_usable(model: object) -> None:
    if not (isinstance(model, PreTrainedModel) and model.can_generate()):
        raise InputError(
            f"{type(model).__name__} is no causal language model of transformers; give what "
            "AutoModelForCausalLM loads, or of a PeftModel its get_base_model()"
        )
    if model.training:
        raise InputError("the model is in training mode; call model.eval()")
    kind = model.config.get_text_config(decoder=True)._attn_implementation
    if kind not in ("sdpa", "eager"):
        raise InputError(
            f"the model's attention is {kind}, which takes no mask for each query; load it with "
            'attn_implementation="sdpa" or "eager"'
        )


def _layout(model: PreTrainedModel, variant: object, catalogue: Catalogue) -> CacheLayout:
    """Plan the variant as a run on the `transformers` backend would."""
    entry = typed_variant(variant) if isinstance(variant, str) else variant
    design = catalogue.design({"name": "variant", **entry} if isinstance(entry, Mapping) else entry)
    config = json.loads(model.config.to_json_string())
    config.pop("quantization_config", None)  # The weights' format does not concern the cache.
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
    context = min(longest or LONGEST_DEFAULT_CONTEXT, LONGEST_DEFAULT_CONTEXT)
    released = read_config(config, context, "transformers").model
    with located(design.name):
        layers = plan_released_layers(design, released.shape, own_layers(released))
        if design.balance or any(layer.conversion for layer in layers):
            raise InputError(f"it changes the weights, which no cache can do; {SAVE}")
    return released_variant(design, released).model.cache_layout()


def _matrices(model: PreTrainedModel, run: StoredModel, storage: str | None) -> Matrices:
    """Return the run's fitted matrices, if it has any, once it has proved to be of this model."""
    job, weights = run.job, {}
    files = released_files(job.released) if job.released else None
    builder = ModelBuilder(job, local_hardware("auto").device, files)
    if job.training or job.conversion:
        weights = run.weights(builder, storage).tensors
        with TemporaryDirectory() as folder:
            save_run(replace(run, announce=lambda _: None), Path(folder), storage)
            scored = read_pretrained(Path(folder), model.dtype)
            _require_same(model, scored, f"it has weights of its own; {SAVE}")
    else:
        assert job.released
        assert files
        scored = read_pretrained(files.folder, stored_dtype(files))
        _require_same(model, scored, f"it scored {job.released.location}; give a run of this model")
    return run.matrices(builder, weights, storage)


def _require_same(model: PreTrainedModel, scored: PreTrainedModel, way_out: str) -> None:
    """Compare the start of each tensor, as far as bfloat16 would keep it."""
    tensors = scored.state_dict()
    for name, weight in model.named_parameters():
        if weight.is_meta or not weight.is_floating_point():  # It is offloaded, or quantised.
            continue
        pair = weight.detach(), tensors.get(name, torch.empty(0))
        ours, theirs = (each.flatten()[:COMPARED_NUMBERS].float().cpu() for each in pair)
        if weight.shape != pair[1].shape or not ours.allclose(theirs, rtol=2**-7, atol=1e-6):
            raise InputError(f"this model's {name} is not the run's, since {way_out}")
