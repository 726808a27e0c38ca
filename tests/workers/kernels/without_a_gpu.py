"""Run as a script: takes a decode step through Triton's own compiler and checks, for some GPU.

Only the driver is a stand-in, and it launches nothing. The model is on the meta device.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.support import model_spec
from workers.kernels.cuda import step
from workers.kernels.stored import NoKernelError, StaticPositions
from workers.model.weights import build_model

CONTEXT = 4096


def stand_in_driver(arch, shared_bytes, launched):
    def launcher(_, metadata):
        return lambda *_: launched.append((metadata.name, metadata.shared))

    utils = SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": shared_bytes},
        load_binary=lambda *_: (0, 0, 0, 0, 1024),
        unload_module=lambda _: None,
    )
    return SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        launcher_cls=launcher,
        utils=utils,
    )


def decode_twice(variant, shape, dtype, launched, events):
    """The first step stands for the warm-up, and the second for the capture of the graph."""
    with torch.device("meta"):
        model = build_model(model_spec(variant, context=CONTEXT, **shape)).to(getattr(torch, dtype))
    tokens = torch.zeros(4, 1, dtype=torch.int64, device="meta")
    positions = StaticPositions(tokens.new_zeros(1), capacity=CONTEXT)
    layers = list(zip(model.new_cache(4, CONTEXT).layers, model.slot_rules, strict=True))
    for own in positions, positions.again():
        launched.clear()
        events.clear()
        try:
            model.hidden(tokens, [step.TritonStep(own, slots, rules) for slots, rules in layers])
        except NoKernelError:
            return None
    return {"launched": launched, "tried": events.count("try"), "built": events.count("build")}


@torch.no_grad()
def main(arch, shared_bytes, cases):
    launched, events, run = [], [], JITFunction.run
    triton.runtime.driver.set_active(stand_in_driver(arch, shared_bytes, launched))
    triton.knobs.runtime.jit_cache_hook = lambda **_: events.append("build")
    JITFunction.run = lambda *args, **kwargs: events.append("try") or run(*args, **kwargs)
    # All tensors of the meta device have the same address.
    step.shares_rows = lambda keys, values: (
        keys.untyped_storage() is values.untyped_storage()
        and (keys.storage_offset(), keys.stride()) == (values.storage_offset(), values.stride())
    )
    for case in cases:
        print(json.dumps(decode_twice(*case, launched, events)), flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
