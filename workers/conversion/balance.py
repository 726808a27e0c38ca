"""Rescales a released model's weights, so that it computes the same and its cache rounds better."""

from collections.abc import Generator
from functools import partial
from importlib.metadata import version

import numpy as np
import torch
from torch import nn

from workers.conversion.calibration import training_windows
from workers.conversion.factors import Factors, folded
from workers.data.arrays import Arrays, Prepared, drafting
from workers.errors import InputError
from workers.model.decoder import Decoder
from workers.released.layout import links, short_name
from workers.released.loading import load_pretrained
from workers.spec.base import DeviceKind, digest
from workers.spec.events import Event, Notice
from workers.spec.jobs import BALANCE_WINDOW, NOT_BALANCED, ConvertedWeights


def balance(
    job: ConvertedWeights, files: Prepared, device: DeviceKind, corpus: Arrays
) -> Generator[Event, None, dict[str, torch.Tensor]]:
    """Return the factors, or raise an `InputError`. Each node finds either only once."""
    from workers.conversion.scales import find_factors  # which imports transformers

    key = digest(job.weights_id, device, version("transformers"))
    with drafting(key) as draft:
        if draft:
            context = min(job.model.shape.context, BALANCE_WINDOW)
            batches = training_windows(job.corpus, corpus, context, job.calibration_tokens)
            windows = [each[0] for each in batches]
            yield Notice(f"balancing on {len(windows) * context:,} tokens, once for all variants")
            model = load_pretrained(job.released.model, files, device, job.dtype)
            try:
                found = yield from find_factors(model, windows, stored_dtype(files))
            except InputError as error:
                found, draft.facts["refusal"] = {}, str(error)
            for name, each in found.items():
                draft.append(name, each, np.float32)
    stored = Prepared(key)
    if reason := stored.facts.get("refusal"):
        raise InputError(f"{NOT_BALANCED}: {reason}; drop `balance`")
    return {name: torch.from_numpy(np.array(each)) for name, each in stored.items()}


@torch.no_grad()
def fold(model: nn.Module, factors: Factors, files: Prepared) -> None:
    """Balance a `Decoder` or a `transformers` model, which was loaded from these files."""
    change = partial(folded, factors=factors, dtype=stored_dtype(files))
    parameters = dict(model.named_parameters())
    if not isinstance(model, Decoder):
        for name, parameter in parameters.items():
            parameter.data = change(parameter.data, short_name(name))
        return
    for link in links(model.spec):
        if f"{link.theirs}.scale" in factors:
            ours = parameters[link.ours]
            link.rows(ours).copy_(link.to_ours(change(link.to_theirs(ours), link.theirs)))


def stored_dtype(files: Prepared) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, files.facts["dtype"])
    return dtype
