"""The cache that a model needs, and what that means on a device: computed, not measured.

    model = from_config(text)  # or from_preset(name), from_spec(spec, name)
    scenario = Scenario.parse({"context": 32_768, "memory": "80GB", "weights": "16GB"})
    for each in [model, *other_variants(model)]:
        print(each.name, size_model(each, scenario))
    print(sizing_notes(model, scenario))

Nothing exported here reads a user's file or the network; `sources.load_architecture` does.
Bad input and unknown architectures raise `InputError`.
"""

from orchestrator.sizing.architecture import VARIANTS, Architecture, from_spec, other_variants
from orchestrator.sizing.budget import (
    CACHE_ELEMENT_BYTES,
    Scenario,
    Sizing,
    size_model,
    sizing_notes,
)
from orchestrator.sizing.presets import PRESET_NAMES, from_preset
from orchestrator.sizing.released import MAX_CONFIG_BYTES, from_config

__all__ = [
    "CACHE_ELEMENT_BYTES",
    "MAX_CONFIG_BYTES",
    "PRESET_NAMES",
    "VARIANTS",
    "Architecture",
    "Scenario",
    "Sizing",
    "from_config",
    "from_preset",
    "from_spec",
    "other_variants",
    "size_model",
    "sizing_notes",
]
