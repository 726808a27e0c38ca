import pytest

from tests.support import model_spec, shape
from tests.workers.model.test_plugin_interface import SOURCE, resolve
from workers.errors import InputError, UnsuitedError
from workers.spec.io_layers import TokenIO
from workers.spec.model import ModelSpec
from workers.spec.variants import Catalogue


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"recent": 16}, "recent: .* add a format"),
        ({"recent": -1, "cache": "int4"}, "recent: must be greater"),
        ({"sinks": 4}, "sinks: .* add `window`, `keep` or a format"),
        ({"evict": "h2o"}, "evict: .* add `keep`"),
        ({"every": 8, "cache": "int4"}, "every: .* add `keep`"),
        ({"keep": 32, "evict": "h20"}, 'evict: "h20" is no eviction rule'),
        ({"keep": 32, "evict": {"name": "snapkv", "windo": 8}}, 'did you mean "window"'),
        ({"keep": 32, "recent": 8, "evict": {"name": "h2o", "spare": 4}}, "raise it to 8"),
        ({"keep": 20, "recent": 16, "sinks": 4}, "keep: 20 leaves the rule nothing"),
        ({"keep": 32, "every": 30}, "keep: 32 leaves the rule nothing"),
        ({"keep": 32, "kind": "mamba2"}, "keep: it keeps only a fixed state"),
        ({"keep": 32, "window": 32}, "keep: its windows already hold only 32"),
        ({"cache": "int4", "recent": 8, "window": 8}, "so none is packed"),
        ({"layers": [{"kv_heads": 2, "keep": 32}]}, r"layers\[0\]: keep: unknown key"),
    ],
    ids=str,
)
def test_nonsense_is_refused_in_words(variant, message):
    with pytest.raises(InputError, match=message):
        model_spec(variant)


def test_an_encoder_is_skipped():
    with pytest.raises(UnsuitedError, match="eviction is defined for decoders only"):
        model_spec({"keep": 32}, ends=TokenIO.model_construct())


def test_different_methods_have_different_words_and_train_the_same_model():
    budget = {"keep": 32, "evict": "snapkv"}
    variants = [
        {"cache": "int4"},
        *({"cache": "int4"} | e for e in ({"recent": 4}, {"sinks": 4}, {"recent": 4, "sinks": 4})),
        *(budget | e for e in ({}, {"keep": 40}, {"every": 8}, {"sinks": 0}, {"recent": 4})),
        *(budget | e for e in ({"cache": "int4"}, {"cache": "int4", "recent": 4})),
        *(budget | {"evict": e} for e in ("h2o", {"name": "snapkv", "window": 2})),
    ]
    resolved = [Catalogue().resolve({"name": "x"} | each, shape()) for each in variants]
    assert len({each.pattern for each in resolved}) == len(variants)
    assert len({str(each.model.cache) for each in resolved}) == len(variants)
    for each in resolved:
        assert ModelSpec.model_validate_json(each.model.model_dump_json()) == each.model
        assert each.model.replace(cache=None) == model_spec("mha")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"cache": "int4", "recent": 0, "sinks": "none"}, {"cache": "int4"}),
        ({"name": "TOVA", "keep": 32}, {"keep": 32, "evict": {"name": "tova"}, "every": 4}),
    ],
)
def test_equal_methods_have_equal_specs(one, other):
    assert model_spec(one) == model_spec(other)


def test_a_windows_sinks_are_exact_only_beside_recent_tokens():
    window = {"window": 16, "sinks": 4, "cache": "int4"}
    assert model_spec(window).cache == "int4"
    assert model_spec(window | {"recent": 2}).cache_layout().slots[0].exact_rows == 6


def test_a_plug_ins_own_field_hides_the_variants_key():
    source = SOURCE.replace("    back: int = 0\n", "    back: int = 0\n    keep: int = 0\n")
    spec = resolve({"kind": "own", "keep": 3}, source)
    assert (spec.cache, '"keep":3' in spec.pattern[0].settings) == (None, True)
