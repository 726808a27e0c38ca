"""Changes one layer of a released model. Only what a variant names changes.

A size that the variant leaves open is the model's own. No window grows, since the layer was never
trained to see further.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workers.errors import InputError
from workers.spec.attention import AttentionSpec, require_room_for_sinks
from workers.spec.cache import Slot
from workers.spec.design import Change
from workers.spec.grouped_tied import GroupedTiedSpec
from workers.spec.hosted import HostedLayer
from workers.spec.latent import LatentSettings, SparseSpec
from workers.spec.layer_plan import LayerPlan
from workers.spec.mixer import MixerSpec
from workers.spec.model import ModelSpec
from workers.spec.recurrent import Mamba2Spec
from workers.spec.shape import Shape

Slots = tuple[Slot, ...]
# A default window or top-k is a quarter of the context, but at most Mistral's 4,096. A quarter of a
# million tokens would save nothing at the usual contexts.
LONGEST_DEFAULT_CONTEXT = 4 * 4096


def own_layers(released: ModelSpec) -> list[LayerPlan]:
    if released.hosted:
        return [each.plan for each in released.mixers if isinstance(each, HostedLayer)]
    shape, layers = released.shape, []
    for mixer in released.mixers:
        assert isinstance(mixer, AttentionSpec)
        label = f"window {mixer.window}" if mixer.window else "full"
        layers.append(LayerPlan(label, mixer.slots(shape), head_dim=shape.head_dim))
    return layers


def describe_rows(slots: Sequence[Slot], is_low_rank: bool = False) -> str:
    first, names = slots[0], [slot.name for slot in slots]
    window = [f"window {first.limit}"] if first.limit else []
    if first.name == "key":
        words = [*(window or ["full"]), f"kv_heads {first.heads}"]
        words += [] if "value" in names else ["k=v"]
    else:
        kind = "gta" if first.name == "tied" else "latent" if is_low_rank else "mla"
        words = [kind, *window, f"width {first.width}"]
    words += [f"sinks {first.sinks}"] if first.sinks else []
    words += [f"top_k {first.reads}"] if first.reads else []
    return " ".join(words) + ("+index" if "index" in names else "")


def _kept_tokens(slots: Sequence[Slot], layer: LayerPlan, mixer: MixerSpec) -> Slots:
    """Give the slots the mixer's window and sinks, unless the layer's own window is narrower."""
    window, sinks = getattr(mixer, "window", None) or layer.window, getattr(mixer, "sinks", None)
    require_room_for_sinks(sinks, window)
    if window and layer.window and layer.window < window:
        window, sinks = layer.window, None
    growth = "window" if window else "token"
    return tuple(slot.replace(growth=growth, limit=window, sinks=sinks or 0) for slot in slots)


def _attention(layer: LayerPlan, change: Change, shape: Shape) -> tuple[Slots, MixerSpec]:
    """Return the slots of a layer under a change that keeps to softmax attention's settings."""
    own = {slot.name: slot for slot in layer.token_slots}
    keeps_groups = "key" in own and change.kind == "gqa" and own["key"].heads < shape.heads
    named = change.mixer(shape, **({"kv_heads": own["key"].heads} if keeps_groups else {}))
    assert isinstance(named, AttentionSpec)
    rows, index = (_from_heads if "key" in own else _from_latent)(own, named, shape)
    reads = rows[0].reads
    if named.rank:
        rank = _rank(named, rows)
        named, rows = named.model_copy(update={"rank": rank}), (Slot(name="latent", width=rank),)
    back = named.layers_back or 0
    return (*(each.replace(reads=reads, layers_back=back) for each in rows), *index), named


def _new_heads(named: AttentionSpec, kv_heads: int | None, shape: Shape) -> AttentionSpec:
    """Check the settings, and return those that decide the keys' and values' rows."""
    return named.replace(kv_heads=kv_heads, window=None, sinks=None).sized(shape).replace(rank=None)


def _from_heads(own: dict[str, Slot], named: AttentionSpec, shape: Shape) -> tuple[Slots, Slots]:
    """Return the new rows and the index of a layer that has keys for each of its KV heads."""
    kv_heads = named.kv_heads or own["key"].heads
    if not named.kv_heads and named.share in ("qk", "qkv") and kv_heads != shape.heads:
        raise InputError(
            f"a query that is also the key needs all {shape.heads} KV heads, but the "
            f"model has {kv_heads}; add kv_heads: {shape.heads}, or use q-k=v"
        )
    mixer = _new_heads(named, kv_heads, shape)
    if "value" not in own and "share" not in named.model_fields_set:
        mixer = mixer.replace(share="kv")
    key, *value = mixer.slots(shape)
    values = (each.replace(width=own.get("value", key).width) for each in value)
    return (key.replace(reads=own["key"].reads), *values), _index(own)


def _from_latent(own: dict[str, Slot], named: AttentionSpec, shape: Shape) -> tuple[Slots, Slots]:
    """A latent already serves as both key and value. It gives way only to a number of heads."""
    mixer = _new_heads(named, named.kv_heads, shape)
    latent = next(iter(own.values()))
    return (mixer.slots(shape), ()) if named.kv_heads else ((latent,), _index(own))


def _index(own: dict[str, Slot]) -> Slots:
    return (own["index"],) if "index" in own else ()


def _rank(mixer: AttentionSpec, rows: Slots) -> int:
    """Return the width of `low-rank`. A latent is of low rank already, so it stays by default."""
    full = sum(slot.heads * slot.width for slot in rows)
    if not isinstance(mixer.rank, int):
        return full if rows[0].name == "latent" else full // 2
    if mixer.rank > full:
        raise InputError(
            f"rank is {mixer.rank}, but the keys and values have only {full} numbers; lower it"
        )
    return mixer.rank


def _latent(layer: LayerPlan, change: Change, shape: Shape) -> tuple[Slots, MixerSpec]:
    first, own = layer.token_slots[0], {}
    index = next((slot for slot in layer.token_slots if slot.name == "index"), None)
    if first.name == "latent":
        own = {"latent": first.width - layer.rope_dim, "rope_dim": layer.rope_dim}
    if change.spec is SparseSpec:
        own |= {"top_k": first.reads or 0, "index_dim": index.width if index else 0}
    mixer = change.mixer(shape, **{key: size for key, size in own.items() if size}).sized(shape)
    assert isinstance(mixer, LatentSettings)
    latent, *new_index = mixer.slots(shape)
    if own.get("rope_dim") == 0 and "rope_dim" not in change.settings:
        latent = latent.replace(width=mixer.latent)
    if layer.window:  # a window needs no indexer
        return (latent.replace(reads=None),), mixer
    reuses_selection = first.reads and not index
    return (latent,) if reuses_selection else (latent, *new_index), mixer


@dataclass(frozen=True)
class ReleasedLayers:
    layers: Sequence[LayerPlan]
    shape: Shape

    def changed(self, layer: LayerPlan, change: Change) -> LayerPlan:
        if change.is_recurrent:
            return self._recurrent(layer, change)
        if not layer.token_slots:  # a recurrent layer takes the model's own attention instead
            layer = next(each for each in self.layers if each.token_slots and not each.borrowed)
        shape = self.shape.replace(
            heads=layer.heads or self.shape.heads,
            head_dim=layer.head_dim,
            context=min(self.shape.context, LONGEST_DEFAULT_CONTEXT),
        )
        if change.plugin:
            mixer = change.mixer(shape).sized(shape)
            slots = mixer.slots(shape) + layer.state_slots
            return replace(layer, label=change.kind, slots=slots, conversion=mixer)
        windows = [each.window for each in (layer, *self.layers) if each.window]
        if change.kind == "swa" and windows:
            window = min(windows[0], max(1, self.shape.context // 4))
            change = replace(change, settings={"window": window, **change.settings})
        if change.spec is AttentionSpec:
            rows, mixer = _attention(layer, change, shape)
        elif change.spec is GroupedTiedSpec:
            rows = (mixer := change.mixer(shape).sized(shape)).slots(shape)
        else:
            rows, mixer = _latent(layer, change, shape)
        rows, label = _kept_tokens(rows, layer, mixer), layer.label
        if rows != layer.token_slots:
            label = describe_rows(rows, is_low_rank=bool(getattr(mixer, "rank", None)))
            label += f"+{layer.state_label}" if layer.state_slots else ""
        return replace(
            layer, label=label, slots=rows + layer.state_slots, conversion=_conversion(mixer)
        )

    def _recurrent(self, layer: LayerPlan, change: Change) -> LayerPlan:
        shape, mixer = self.shape, change.mixer(self.shape).sized(self.shape)
        own = next((e for e in (layer, *self.layers) if e.state_label == change.kind), None)
        if own is None:
            return LayerPlan(change.kind, mixer.slots(shape), conversion=mixer)
        slots = own.state_slots
        if isinstance(mixer, Mamba2Spec) and change.settings.keys() - {"kind"}:
            state, state_dim = slots[0], slots[0].rows(0)
            groups = max(1, (slots[-1].width - state.heads * state.width) // (2 * state_dim))
            heads = shape.width // state.width if "expand" in change.settings else state.heads
            shape = shape.replace(heads=heads, head_dim=state.width)
            state, conv = change.mixer(shape, state_dim=state_dim, groups=groups).slots(shape)
            slots = state, *(each.replace(width=conv.width) for each in slots[1:])
        return LayerPlan(change.kind, slots, notes=own.notes, conversion=mixer)


def _conversion(mixer: MixerSpec) -> MixerSpec | None:
    """Return the mixer, unless it only names the tokens to keep."""
    if not isinstance(mixer, AttentionSpec):
        return mixer
    named = mixer.model_dump(
        exclude_unset=True, exclude_none=True, exclude={"kind", "window", "sinks"}
    )
    return AttentionSpec(**named) if named else None
