import pytest

from tests.support import model_spec, shape, train_job
from workers.conversion.targets import released_variant
from workers.errors import InputError
from workers.spec.attention import AttentionSpec
from workers.spec.base import digest
from workers.spec.jobs import TrainJob
from workers.spec.model import ModelSpec
from workers.spec.variants import CAUSAL_NAMES, Catalogue


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("MHA", "qkv"),
        ("mha", "gqa-4"),
        ("mqa", {"kv_heads": "1"}),
        ("K=V", "q≠k=v"),
        ("q-gqa-2", {"kind": "attention", "kv_heads": 2, "share": "kv"}),
        ("swa", {"window": 20}),
        ({"cache": "int8"}, {"cache": {"keys": "INT8", "values": "int8"}}),
        ("mla", {"layers": ["mla", {"kind": "mla", "latent": 8, "rope_dim": 8}]}),
        ("hybrid-kda", {"layers": ["kda", {"kind": "mla", "gate": "true"}]}),
    ],
    ids=str,
)
def test_equal_models_have_equal_ids_however_they_are_written(one, other):
    assert digest(model_spec(one)) == digest(model_spec(other))


def test_different_names_are_different_models():
    same_as_another = {"attention", "gqa"}
    names = [name for name in CAUSAL_NAMES if name not in same_as_another]
    assert len({digest(model_spec(name)) for name in names}) == len(names)


def test_job_ids_stay_as_they_are_so_that_stored_results_are_found():
    ids = {name: train_job(name).id for name in ("mha", "q-gqa-2", "dsa", "hybrid-mamba2")}
    assert ids == {
        "mha": "dcb1f55b344885e8fd46",
        "q-gqa-2": "153b20501d68b2936435",
        "dsa": "4f8bda42a899d5c42860",  # see `TrainJob._corrections`
        "hybrid-mamba2": "2b0b6e3ce21ba1530a1e",
    }


@pytest.mark.parametrize("name", CAUSAL_NAMES)
def test_a_job_survives_json(name):
    job = train_job(name)
    assert TrainJob.model_validate_json(job.model_dump_json()).id == job.id


def test_a_changed_copy_of_a_job_has_another_id():
    job = train_job()
    assert job.id != job.replace(seed=1).id == train_job(seed=1).id


@pytest.mark.parametrize(
    ("variant", "layers", "pattern"),
    [
        ("hybrid-lightning", 16, "7×lightning, mla"),
        ("hybrid-lightning", 4, "3×lightning, mla"),
        ("hybrid-kda", 6, "3×kda, gated-mla, 2×kda"),
        ("local-global", 2, "swa, mha"),
        ({"name": "x", "kind": "local-global", "ratio": 5}, 12, "5×swa, mha"),
    ],
)
def test_a_preset_shortens_its_ratio_to_end_on_a_full_layer(variant, layers, pattern):
    assert Catalogue().resolve(variant, shape(layers=layers)).pattern == pattern


def test_only_layers_of_one_kind_share_a_cache():
    model = model_spec({"kind": "local-global", "ratio": 1, "cla": 2}, layers=4)
    found = [(mixer.window, mixer.layers_back) for mixer in model.mixers]
    assert found == [(20, None), (None, None), (20, 2), (None, 2)]


def test_keys_and_values_have_formats_of_their_own():
    both = model_spec({"cache": {"keys": "int8", "values": "int4"}}).cache_layout()
    keys = model_spec({"cache": {"keys": "int8"}}).cache_layout()
    assert both.bytes_per_token() == 2 * 4 * ((16 + 2) + (8 + 4))
    assert keys.bytes_per_token() == 2 * 4 * ((16 + 2) + 2 * 16)


def released(variant, *mixers):
    model = ModelSpec.of(shape(heads=9, layers=4), mixers)
    entry = {"name": "x", **variant} if isinstance(variant, dict) else variant
    return released_variant(Catalogue().design(entry), model).model.mixers


def test_gqa_keeps_the_key_heads_of_a_released_model_that_is_grouped():
    assert {mixer.kv_heads for mixer in released("gqa", AttentionSpec(kv_heads=3))} == {3}


@pytest.mark.parametrize(
    ("variant", "kept"),
    [
        ({"window": 4}, [(4, None), (4, None)]),
        ({"window": 30, "sinks": 2}, [(8, None), (30, 2)]),
        ({"window": None}, [(8, None), (None, None)]),
        ("swa", [(8, None), (8, None)]),
        ("local-global", [(8, None), (None, None)]),
    ],
    ids=str,
)
def test_a_released_model_s_window_is_never_widened(variant, kept):
    mixers = released(variant, AttentionSpec(window=8), AttentionSpec())
    assert [(mixer.window, mixer.sinks) for mixer in mixers] == 2 * kept


def test_a_window_stops_growing_and_a_state_never_starts():
    layout = model_spec({"layers": ["swa", "mqa", "kda"]}, layers=3).cache_layout()
    state = 4 * 4 * 16 * 16 + 2 * 3 * 192
    assert layout.state_bytes() == state
    assert layout.bytes_per_token() == 2 * 32
    assert layout.stored_bytes(10) == 2 * (10 * 128 + 10 * 32) + state
    assert layout.stored_bytes(1000) == 2 * (20 * 128 + 1000 * 32) + state


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("gqa-3", "does not divide 4 heads; use 1, 2, 4"),
        ("gqa-0", "greater than or equal to 1"),
        ("mah", 'did you mean "m'),
        ({"kv_head": 2}, 'kv_head: unknown key; did you mean "kv_heads"'),
        ({"share": "qk", "kv_heads": 2}, "needs all 4 key heads"),
        ({"unrotated_value": True}, "only where a rotated key is also the value"),
        ({"kind": "mla", "share": "kv"}, "already has one latent"),
        ({"kind": "kda", "window": 8}, "keeps a fixed state"),
        ({"kind": "mla", "rope_dim": 3}, "make it even"),
        ({"kind": "dsa", "index_dim": 4}, "raise index_dim"),
        ({"kind": "mamba2", "groups": 3}, "groups is 3"),
        ({"layers": ["kda", "kda", "mla"]}, "the pattern has 3 layers, but the scale only 2"),
        ({"layers": ["kda", "hybrid-kda"]}, r"layers\[1\]: hybrid-kda is a pattern itself"),
        ({"layers": ["kda", "mla"], "gate": True}, "set this on each layer"),
        ({"kind": "local-global", "ratio": 3}, "the pattern has 4 layers"),
        ({"kind": "local-global", "cla": 2}, "with 1 of one kind"),
        ({"cache": {"key": "int8"}}, 'cache.key: unknown key; did you mean "keys"'),
        ({"cache": {"keys": "int1"}}, "cache.keys: .*int1"),
        ({"cache": "int1"}, "cache: .*int1"),
        ({"kind": "mla", "cache": {"keys": "int8"}}, "no values apart from its keys"),
    ],
    ids=str,
)
def test_what_the_mathematics_forbids_is_refused_with_the_reason(variant, message):
    with pytest.raises(InputError, match=message):
        model_spec(variant)
