"""`size` gives the bytes that a run allocates, for every built-in variant and format."""

import json

import pytest
import torch

from orchestrator.resolution.released_config import read_config
from tests.released_models import LLAMA
from tests.suites import cli
from workers.cache import formats
from workers.conversion.targets import released_variant
from workers.errors import InputError
from workers.model.cache import Cache
from workers.spec.shape import Shape
from workers.spec.variants import CAUSAL_NAMES, Catalogue

CONTEXT = 48
SIZES = LLAMA | {"num_hidden_layers": 8}
WINDOWS = {"sliding_window": 8, "layer_types": 4 * ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 20, "qk_rope_head_dim": 4, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT |= {key: SIZES[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
CONFIGS = {
    "grouped": SIZES | {"model_type": "llama"},
    "windowed": SIZES | {"model_type": "mistral", "sliding_window": 20},
    "mixed": SIZES | {"model_type": "ministral"} | WINDOWS,
    "latent": LATENT | {"model_type": "deepseek_v3"},
}
SHAPE = Shape(
    layers=8, width=48, heads=4, head_dim=16, ffn=8, context=CONTEXT, vocab=8, style="llama"
)
OURS = [name for name, form in formats.FORMATS.items() if not form.engine]
FORMATS = [None, "fit3", *(name for name in OURS if not name.startswith("fit"))]
METHODS = [
    {"cache": "int4", "recent": 3, "sinks": 2},
    {"cache": ["int8", "int4", "none"], "recent": 3},
    {"keep": 7, "evict": "h2o"},
    {"keep": 7, "every": 30, "cache": "int4", "recent": 2},
]
NAMED = [{"kind": name} for name in ("released", *CAUSAL_NAMES)]
WRITTEN = [{"window": 12, "sinks": 2}, {"window": 30}, {"kind": "low-rank", "rank": 10}]


def sizes(folder, config, variants):
    (folder / "config.json").write_text(json.dumps(config))
    flags = [word for each in variants for word in ("--variant", json.dumps(each))]
    rows = cli("size", folder, "--context", CONTEXT, *flags, "--format", "json").rows()
    return {row["model"]: row["cache_bytes"] for row in rows[1:]}


def allocated(spec):
    """Return the bytes of the tensors that a model with 16-bit weights decodes with."""
    return Cache(spec.cache_layout(), 1, CONTEXT, torch.bfloat16).measured_bytes()


def in_every_format(variants):
    entries = [each | {"cache": form} if form else each for each in variants for form in FORMATS]
    entries += [each | method for each in variants for method in METHODS]
    return [each | {"name": f"v{number}"} for number, each in enumerate(entries)]


@pytest.mark.parametrize("name", ["grouped", "windowed", "mixed"])
def test_every_variant_that_a_released_model_can_run(tmp_path, name):
    released, runs, refused = read_config(CONFIGS[name], CONTEXT).model, {}, set()
    pair = [{"cache": {"keys": "int8", "values": "int4"}}]
    variants = in_every_format(NAMED + WRITTEN) + [each | {"name": "pair"} for each in pair]
    for each in variants:
        try:
            runs[each["name"]] = allocated(
                released_variant(Catalogue().design(each), released).model
            )
        except InputError:
            refused.add(each.get("kind"))
    assert not refused & {None, "released", "mha", "gqa", "mqa", "swa", "low-rank", "local-global"}
    assert sizes(tmp_path, CONFIGS[name], [e for e in variants if e["name"] in runs]) == runs


MLA = {"kind": "mla", "latent": 20, "rope_dim": 4}
GROUPED = {"kv_heads": 2}


@pytest.mark.parametrize(
    ("name", "variant", "twin"),
    [
        ("latent", {"kind": "released"}, MLA),
        *(("latent", {"kind": kind}, MLA) for kind in ("mla", "q-k=v", "low-rank")),
        *(("latent", {"kind": kind}, MLA | {"kind": kind}) for kind in ("dsa", "gated-mla")),
        *(("latent", {"kind": kind}, {"kind": kind}) for kind in ("mha", "gqa", "q-mqa", "gta-2")),
        ("latent", {"kind": "swa"}, {"rank": 24, "window": 12}),
        ("latent", {"kind": "hybrid-kda"}, {"layers": ["kda", "kda", "kda", MLA]}),
        *(("grouped", {"kind": kind}, {"kind": kind}) for kind in ("mla", "dsa", "gta")),
        ("grouped", {"kind": "cla-2"}, GROUPED | {"cla": 2}),
        ("grouped", {"kind": "hybrid-mamba2"}, {"kind": "hybrid-mamba2"}),
        ("windowed", {"kind": "gta-2"}, {"layers": [{"kind": "gta-2", "window": 20}]}),
        ("mixed", {"kind": "cla-2"}, {"layers": [GROUPED | {"window": 8}, GROUPED], "cla": 2}),
    ],
    ids=str,
)
def test_a_design_that_must_be_trained_has_the_size_of_its_trained_twin(
    tmp_path, name, variant, twin
):
    runs = {
        each["name"]: allocated(Catalogue().resolve(each, SHAPE).model)
        for each in in_every_format([twin])
    }
    assert sizes(tmp_path, CONFIGS[name], in_every_format([variant])) == runs


def test_the_bytes_of_each_method_worked_by_hand(tmp_path):
    """There are 8 layers of 2 KV heads, whose rows of 16 numbers take 32 bytes, or 12 in int4."""
    variants = [
        {"name": "exact", "cache": "int4", "recent": 6, "sinks": 2},
        {"name": "evicted", "keep": 16, "evict": "h2o"},
        {"name": "prompt", "keep": 8, "every": 32, "evict": "keydiff"},
    ]
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["grouped"]))
    flags = [word for each in variants for word in ("--variant", json.dumps(each))]
    shown = cli("size", tmp_path, "--context", 48, "--memory", "1MB", *flags, "--format", "json")
    _, exact, evicted, prompt = shown.rows()
    assert exact["cache_bytes"] == 16 * 2 * (8 * 32 + 40 * 12)
    assert exact["longest_context"] == 8 + (10**6 - 16 * 2 * 8 * 32) // (16 * 2 * 12)
    assert evicted["cache_bytes"] == 16 * 16 * (2 * 32 + 4 + 4)  # with a position and a score
    assert evicted["cache_bytes_per_token"] == 0
    assert prompt["cache_bytes"] == 16 * 32 * (2 * 32 + 4)
    assert prompt["kept_cache_bytes"] == 16 * 8 * (2 * 32 + 4)
    assert prompt["sequences_that_fit"] == 10**6 // prompt["cache_bytes"]
