"""Builds a model's layers from the kind of each, which transformers lists in `layer_types`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from orchestrator.sizing.config import Config
from workers.spec.layer_plan import LayerPlan

Reader = Callable[[Config], list[LayerPlan]]
Builder = Callable[[Config], LayerPlan]

FULL = "full_attention"
SLIDING = "sliding_attention"
INDEXED = "indexed_attention"
LINEAR = "linear_attention"
HYBRID = "hybrid"
HYBRID_SLIDING = "hybrid_sliding"
MAX_LOOPS = 64


def kinds(config: Config, known: Collection[str]) -> list[str]:
    """Return the kind of each layer. If the model type lists none, all are of the first kind."""
    listed = config.get("layer_types") or config.filled.get("layers_block_type")
    if listed is None and "layer_types" not in config.own:
        listed = [next(iter(known))] * config.depth()
    found = config.overridden({"layer_types": listed}).choices("layer_types", known)
    if "layer_types" not in config.own and (stated := config.values.get("layer_types")) is not None:
        older = {"attention": FULL, "mamba": LINEAR}
        names = config.overridden({"layer_types": stated}).choices("layer_types", [*known, *older])
        if [older.get(name, name) for name in names] != found:
            raise config.error(
                "layer_types", f"it differs from what the other keys of {config.model_type} imply"
            )
    return found


def stack(builders: Mapping[str, Builder], varying: Collection[str] = ()) -> Reader:
    """Return a reader with a builder for each kind of layer. `varying` keys may differ by layer."""

    def read(config: Config) -> list[LayerPlan]:
        pattern, table = kinds(config, builders), config.section("per_layer_config")
        if builders.keys() & {SLIDING, HYBRID_SLIDING}:
            config.read.add("sliding_window")  # It may be stated though no layer has a window.
        usual = {kind: builders[kind](config) for kind in dict.fromkeys(pattern)}
        layers = [usual[kind] for kind in pattern]
        for number in table.values:
            changes = table.section(number).values
            for key in changes:
                table.choice(number, key, varying)
            own = replace(config.overridden(changes), values={**config.values, **changes})
            heads = own.size("num_attention_heads") if "num_attention_heads" in changes else None
            layers[int(number)] = replace(builders[pattern[int(number)]](own), heads=heads)
        return layers

    return read


def flagged(key: str, names: tuple[str, str], reader: Reader) -> Reader:
    """Also read a publisher's list with a 0 or a 1 for each layer, which transformers ignores."""

    def read(config: Config) -> list[LayerPlan]:
        if config.get(key) and not config.values.get("layer_types"):
            config = config.overridden({"layer_types": [names[i] for i in config.numbers(key, 1)]})
        return reader(config)

    return read


def shared(config: Config, layers: list[LayerPlan]) -> list[LayerPlan]:
    """Let each layer attend to the keys and values of the one that `kv_source_layers` names."""
    sources = config.numbers("kv_source_layers", len(layers) - 1)
    for i, source in enumerate(sources):
        if source > i or sources[source] != source:
            raise config.error(
                f"kv_source_layers[{i}]",
                f"found {source}; name this layer, or an earlier one with a cache of its own",
            )
    return [layers[i] if i == each else layers[each].reused() for i, each in enumerate(sources)]


def require_kept(config: Config, key: str) -> None:
    """Refuse a stated size that transformers has replaced with what other keys imply."""
    if config.values.get(key) not in (None, implied := config.get(key)):
        raise config.error(key, f"the other keys imply {implied}; make them agree")


def named(names: str, reader: Reader) -> dict[str, Reader]:
    return dict.fromkeys(names.split(), reader)
