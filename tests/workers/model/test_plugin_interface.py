"""A plug-in can do what the built-in designs do: masks, sinks, other dtypes and shared caches."""

import json

import pytest
import torch

from tests.released_models import LLAMA
from tests.suites import cli
from tests.support import cached_logits, shape
from workers.errors import InputError
from workers.model.checks import check_model
from workers.model.weights import initial_model
from workers.spec.variants import Catalogue

SOURCE = """
from torch import nn
from qkvbench import Mixer, MixerSpec, Projections, Slot, merge_heads, split_heads


class Own(Mixer):
    def __init__(self, spec, shape):
        super().__init__()
        self.spec, self.dim, inner = spec, shape.head_dim, shape.heads * shape.head_dim
        parts = ["query"] if spec.back else ["query", "key", "value"]
        self.project = Projections(shape.width, dict.fromkeys(parts, inner))
        self.out = nn.Linear(inner, shape.width, bias=False)

    def forward(self, x, step):
        spec = self.spec
        parts = {name: split_heads(y, self.dim) for name, y in self.project.split(x).items()}
        if spec.back:
            keys, values = step.read("key"), step.read("value")
        else:
            keys = step.append("key", step.rotate(parts["key"], self.dim))
            values = step.append("value", parts["value"]).to(x.dtype)
        at, seen, mask = step.positions[:, None], step.positions_of(keys, spec.sinks), None
        if spec.masked:  # a window of 9 with 2 sinks, written for each head
            mask = ((at - seen < 7) | (seen < 2)).expand(1, keys.shape[1], -1, -1)
        query = step.rotate(parts["query"], self.dim)
        out = step.attend(query, keys, values, spec.window, sinks=spec.sinks, mask=mask)
        return self.out(merge_heads(out))


class OwnSpec(MixerSpec):
    kind: str = "own"
    window: int | None = None
    sinks: int = 0
    masked: bool = False
    back: int = 0
    dtype: str | None = None

    def slots(self, shape):
        growth = "window" if self.window else "token"
        keys = dict(heads=shape.heads, width=shape.head_dim, growth=growth, limit=self.window)
        keys |= dict(sinks=self.sinks, layers_back=self.back)
        return Slot(name="key", **keys), Slot(name="value", dtype=self.dtype, **keys)

    def mixing_macs(self, shape, context):
        return 2 * shape.heads * shape.head_dim * context

    def build(self, shape, layer):
        return Own(self, shape)
"""


def resolve(variant, source=SOURCE):
    catalogue = Catalogue()
    catalogue.add_plugin(source)
    return catalogue.resolve({"name": "test"} | variant, shape()).model


@pytest.mark.parametrize(
    ("own", "builtin"),
    [
        ({"kind": "own", "masked": True}, {"window": 9, "sinks": 2}),
        ({"kind": "own", "window": 9, "sinks": 2}, {"window": 9, "sinks": 2}),
        ({"layers": ["own", {"kind": "own", "back": 1}]}, {"cla": 2}),
        ({"kind": "own", "cache": "int8"}, {"cache": "int8"}),
    ],
    ids=["mask", "sinks", "shared", "packed"],
)
def test_a_plug_in_rebuilds_a_built_in_design(own, builtin):
    ours, theirs = (initial_model(resolve(each), seed=0).eval() for each in (own, builtin))
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        other.data.copy_(mine.data.add_(0.1 * torch.randn_like(mine)))
    tokens = torch.randint(256, (2, 45))
    torch.testing.assert_close(ours(tokens), theirs(tokens), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        cached_logits(ours, tokens), cached_logits(theirs, tokens, True), atol=1e-4, rtol=0
    )
    if not own.get("masked"):
        assert ours.spec.cache_layout() == theirs.spec.cache_layout()
    assert False not in [each.passed for each in check_model(ours.spec)]


def test_a_slot_keeps_its_own_dtype():
    model = initial_model(resolve({"kind": "own", "dtype": "float16"}), seed=0)
    cache = model.new_cache(1, 10)
    assert cache.layers[0]["value"].dtype == torch.float16
    assert (
        cache.measured_bytes() == model.spec.cache_layout().stored_bytes(10, 4) == 2 * 10 * 64 * 6
    )


def test_reading_a_slot_that_no_layer_stores_is_refused():
    with pytest.raises(InputError, match='reads the slot "key" of layer -1'):
        list(resolve({"kind": "own", "back": 1}).cache_layout().borrowings())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        *(
            ('"own"', f'"{name}"', "is taken")
            for name in ("low-rank", "gta-2", "cla-3", "released")
        ),
        ("    back: int", "    cache: int = 0\n    back: int", "has the key `cache`"),
    ],
)
def test_a_plug_in_cannot_take_a_name_or_a_setting_that_is_built_in(old, new, words):
    with pytest.raises(InputError, match=words):
        Catalogue().add_plugin(SOURCE.replace(old, new))


def test_size_counts_plug_ins_and_every_new_design_for_a_released_model(tmp_path):
    (tmp_path / "own.py").write_text(SOURCE)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"model_type": "llama"}))
    # The bytes for 100 tokens in two layers, which have 4 heads of 16 and 2 key heads.
    expected = {
        "{kind: own, window: 9, sinks: 2}": 2 * 9 * 2 * 4 * 16 * 2,
        "{window: 9, sinks: 2}": 2 * 9 * 2 * 2 * 16 * 2,
        "cla-2": 100 * 2 * 2 * 16 * 2,
        "gta-2": 2 * 100 * (2 * 16 + 8) * 2,
        "low-rank": 2 * 100 * 32 * 2,
        "{cache: int8}": 2 * 100 * 2 * 2 * (16 + 2),
        "{kind: low-rank, rank: 40, cache: int4}": 2 * 100 * (20 + 2 * 4),
        "{kind: q-k=v, cla: 2, cache: float8}": 100 * 2 * (16 + 2),
    }
    flags = [word for each in expected for word in ("--variant", each)]
    rows = cli(
        "size",
        tmp_path,
        "--context",
        100,
        "--plugin",
        tmp_path / "own.py",
        *flags,
        "--format",
        "json",
    ).rows()
    assert [row["cache_bytes"] for row in rows[1:]] == list(expected.values())
    assert {row["state_bytes"] for row in rows} == {0}
