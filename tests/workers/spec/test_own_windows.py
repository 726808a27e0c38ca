from tests.support import shape
from workers.conversion.targets import released_variant
from workers.spec.attention import AttentionSpec
from workers.spec.model import ModelSpec
from workers.spec.variants import Catalogue


def test_a_format_leaves_the_sinks_of_a_model_s_own_window_in_sight():
    sizes = shape()
    released = ModelSpec.of(sizes, [AttentionSpec(window=8)] * sizes.layers)
    plain, packed = (
        released_variant(Catalogue().design({"name": "x", "sinks": 2} | keys), released).model
        for keys in ({}, {"cache": "int4"})
    )
    assert plain.pattern[0].sinks == 2
    assert packed == plain.replace(cache="int4")
