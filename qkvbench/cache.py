"""`qkvbench.Cache`, which gives a variant's cache to `generate` of `transformers`."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from orchestrator.models.data_cache import released_files
from orchestrator.models.loading import StoredModel
from orchestrator.resolution.plugins import allow_stored, load_catalogue
from orchestrator.resolution.released_config import read_config
from orchestrator.sizing.variants import typed_variant
from qkvbench.api import Location, _db, _storage
from qkvbench.output.formats import say
from workers.backends.generation import GenerationCache
from workers.backends.transformers import TransformersBackend
from workers.conversion.balance import stored_dtype
from workers.conversion.targets import released_variant
from workers.data.paths import expand_home
from workers.errors import InputError, located
from workers.released.pretrained import read_pretrained
from workers.spec.applying import plan_released_layers
from workers.spec.cache import CacheLayout
from workers.spec.released_layers import LONGEST_DEFAULT_CONTEXT, own_layers
from workers.spec.variants import Catalogue

COMPARED_NUMBERS = 4096  # of each tensor. Further training changes nearly all of them.
OTHER_WEIGHTS = (
    "it changes the weights, which no cache can do; write them with `qkvbench save RUN_ID FOLDER`, "
    "load that folder, and give its Cache only the keys that concern the cache, if there are any"
)


class Cache(GenerationCache):
    """A cache for `model.generate(..., past_key_values=cache)` that holds a variant's bytes.

    `variant` is written as in a suite: a name, a mapping or its YAML text. A fitted format needs
    the id of a `run` instead, which brings its variant and its calibration.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        variant: str | Mapping[str, object] | None = None,
        *,
        run: str | None = None,
        db: Location | None = None,
        storage: Location | None = None,
        plugins: Iterable[Location] = (),
        trust_code: bool = False,
    ) -> None:
        _require_usable(model)
        if (variant is None) == (run is None):
            raise InputError("give either a variant or the id of a run, as run=")
        matrices, self._fitted_for = None, None
        if run is None:
            files = (expand_home(os.fspath(each)) for each in plugins)
            layout = _layout(model, variant, load_catalogue(files))
        else:
            stored = StoredModel.find(run, _db(db), say)
            with located(f"run {stored.row.id}"):
                allow_stored(stored.job.model, trust_code)
                _require_same_weights(model, stored)
                layout, matrices = (
                    stored.job.model.cache_layout(),
                    stored.matrices(_storage(storage)),
                )
            self._fitted_for = stored.job.calibration and stored.job.calibration.context
        super().__init__(TransformersBackend(model, layout, matrices))

    def read(self, *args: Any, **kwargs: Any) -> Tensor:
        logits = super().read(*args, **kwargs)
        if self._fitted_for and self.get_seq_length() > self._fitted_for:
            warnings.warn(
                f"the cache's format was fitted for {self._fitted_for:,} tokens, and may lose more "
                "beyond them; take a run with a longer context",
                stacklevel=1,
            )
            self._fitted_for = None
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
            raise InputError(OTHER_WEIGHTS)
    layout = released_variant(design, released).model.cache_layout()
    if layout.shared_bytes():
        raise InputError(
            f"{design.name}: a fitted format needs calibration; score this variant in a suite "
            "whose task has a `corpus`, or with `qkvbench shrink`, and give its id as run="
        )
    return layout


def _require_same_weights(model: PreTrainedModel, stored: StoredModel) -> None:
    """Compare the start of each tensor with the run's, as far as bfloat16 would keep it."""
    job = stored.job
    if job.training or job.conversion or not job.released:
        raise InputError(
            f"{OTHER_WEIGHTS}. For a fitted format, score that folder as the `model` of a scale, "
            "and give the id of that run"
        )
    files = released_files(job.released)
    scored = read_pretrained(files.folder, stored_dtype(files)).state_dict()
    for name, weight in model.named_parameters():
        if weight.is_meta or not weight.is_floating_point():  # It is offloaded, or quantised.
            continue
        pair = weight.detach(), scored.get(name, torch.empty(0))
        ours, theirs = (each.flatten()[:COMPARED_NUMBERS].float().cpu() for each in pair)
        if weight.shape != pair[1].shape or not ours.allclose(theirs, rtol=2**-7, atol=1e-6):
            raise InputError(
                f"it scored {job.released.location}, and this model's {name} differs from that "
                "one's; give a run of this model"
            )
