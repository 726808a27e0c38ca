"""`match: cache`. The expected sizes are worked by hand from each design's cache."""

import random

import pytest

from orchestrator.resolution.matching import largest_within
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.suite.loading import load_suite
from tests.orchestrator.plan.test_jobs import plan
from tests.released_models import make_model, released_keys
from tests.suites import cli, write_suite
from workers.errors import InputError

# gqa-2 caches 2 × 2 × head_dim numbers for each token and layer: 64 and 128.
SCALES = """{
  a: {layers: 2, width: 64, heads: 4, context: 64},
  b: {layers: 4, width: 256, heads: 8, context: 128}}"""
PLUGIN = """
from qkvbench import InputError, MixerSpec, Slot
from workers.spec.attention import AttentionSpec

class Narrow(MixerSpec):
    kind: str = "narrow"
    pairs: int = 1
    free_setting = "pairs"

    def sized(self, shape):
        if self.pairs % 3:
            raise InputError("pairs must be a multiple of 3")
        return self

    def slots(self, shape):
        return (Slot(name="row", width=2 * self.pairs),)

    def mixing_macs(self, shape, context):
        return 1

    def build(self, shape, layer):
        return AttentionSpec().build(shape, layer)
"""


def resolved(folder, variants, **keys):
    keys = {"match": "cache", "scales": SCALES, "tasks": "none"} | keys
    return resolve_entries(load_suite(write_suite(folder, variants=f"[{variants}]", **keys)))


def chosen(resolution):
    return [entry.matched for entry in resolution.entries if entry.variant != resolution.baseline]


def cache(entry):
    return entry.model.cache_layout().stored_bytes(entry.model.shape.context)


@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        ("mla", ["latent: 56", "latent: 112"]),  # the rotary key takes head_dim / 2
        ("{name: x, kind: mla, rope_dim: 4}", ["latent: 60", "latent: 124"]),
        ("{name: x, kind: mla, cache: fp8}", None),
        ("dsa", ["latent: 48", "latent: 96"]),  # and the index another head_dim / 2
        ("low-rank", ["rank: 64", "rank: 128"]),
        ("swa", ["window: 32", "window: 32"]),  # MHA has 2 and 4 times the heads
        ("{name: x, window: Match, sinks: 20}", ["window: 32", "window: 32"]),
        ("{name: x, kind: mla, latent: match}", ["latent: 56", "latent: 112"]),
        ("{name: x, share: kv, kv_heads: match}", ["kv_heads: 4", "kv_heads: 4"]),
        ("{name: x, layers: [mqa, mla]}", ["latent: 88", "latent: 176"]),
        ("{name: x, layers: [mqa, {window: match}]}", ["window: 48", "window: 48"]),
    ],
)
def test_a_free_setting_gets_the_baselines_cache_at_every_scale(tmp_path, variant, sizes):
    resolution = resolved(tmp_path, f"gqa-2, {variant}")
    small, own_small, large, own_large = map(cache, resolution.entries)
    assert (small, large) == (2 * 64 * 64 * 2, 4 * 128 * 128 * 2)
    assert (own_small, own_large) == (small, large)
    assert sizes is None or chosen(resolution) == sizes
    assert len(resolution.choices) == 2
    assert not resolution.warnings


def test_a_matched_variant_is_the_same_job_as_one_written_out(tmp_path):
    written = plan(tmp_path, variants="[gqa-2, {name: mla, latent: 28}]", match="parameters")
    matched = plan(tmp_path, variants="[gqa-2, mla]", match="[Parameters, cache]")
    listed = plan(tmp_path, variants="[gqa-2, {name: mla, latent: 28}]", match="[parameters]")
    assert matched.run_ids == written.run_ids
    assert matched.entries[1].model.shape.ffn != matched.entries[0].model.shape.ffn
    assert listed.runs[0].comparison == written.runs[0].comparison


@pytest.mark.parametrize(
    ("variant", "setting", "remark"),
    [
        ("mha", "none", "100% larger than that of gqa-2; it has no free setting"),
        (
            "{name: x, kind: mla, latent: 55}",
            "none",
            "1.56% smaller than that of gqa-2; write `lat",
        ),
        ("{name: x, window: 8}", "none", "75% smaller than that of gqa-2; write `window: match`"),
        # 7 blocks of 32 numbers take 126 of the 128 bytes.
        ("{name: x, kind: mla, cache: q4_0}", "latent: 216", "1.56% smaller than that of gqa-2; l"),
        ("{name: swa, kv_heads: 1}", "window: 64", "50% smaller than that of gqa-2; window: 64 is"),
        ("{name: mla, rope_dim: 64}", "none", "even latent: 1 is too large, so it keeps its def"),
        ("{name: x, window: match, sinks: 40}", "window: 41", "28.1% larger than that of gqa-2; w"),
    ],
)
def test_what_cannot_match_is_a_warning_with_its_gap(tmp_path, variant, setting, remark):
    scale = "{a: {layers: 2, width: 64, heads: 4, context: 64}}"
    resolution = resolved(tmp_path, f"gqa-2, {variant}", scales=scale)
    (warning,) = resolution.warnings
    assert "not matched" in warning
    assert remark in warning
    assert (chosen(resolution), resolution.choices) == ([setting], [])


def test_the_search_agrees_with_trying_every_size():
    draw = random.Random(0)
    for _ in range(300):
        low, step, block = draw.randint(1, 300), draw.choice([1, 2, 32]), draw.choice([1, 8])
        high, level = draw.choice([4 * low + 64, 2**24]), draw.randint(low + 64, 1500)

        def bytes_of(size, low=low, high=high, step=step, block=block, level=level):
            if not low <= size <= high or size % step:
                raise InputError("not allowed")
            return -(-min(size, level) // block)

        allowed = [n for n in range(low, min(high, 2000) + 1) if n % step == 0]
        target = draw.randint(1, 2 * bytes_of(allowed[-1]))
        best = max((n for n in allowed if bytes_of(n) <= target), default=allowed[0])
        size = largest_within(target, bytes_of)
        assert bytes_of(size) == bytes_of(best)
        assert size <= best


@pytest.mark.parametrize(
    ("variant", "token_bytes"),
    [
        ("{name: x, evict: keydiff}", 4 * (64 + 4)),  # a head's key and value, and its position
        ("{name: x, evict: keydiff, keep: match, cache: fp8}", 4 * (32 + 4)),
    ],
)
def test_an_eviction_keeps_the_most_tokens_that_fit_with_their_positions(
    tmp_path, variant, token_bytes
):
    scale = "{a: {layers: 2, width: 64, heads: 4, context: 512}}"
    resolution = resolved(tmp_path, f"mqa, {variant}", scales=scale)
    assert chosen(resolution) == [f"keep: {512 * 64 // token_bytes}"]


def test_a_plugin_names_its_own_setting(tmp_path):
    (tmp_path / "narrow.py").write_text(PLUGIN)
    resolution = resolved(tmp_path, "gqa-2, narrow", plugins="[narrow.py]")
    assert chosen(resolution) == ["pairs: 30", "pairs: 63"]  # 32 and 64 are not allowed


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_released_models_window_is_sized_to_a_format(tmp_path, backend):
    make_model(tmp_path / "model")
    scales = f"{{m: {{model: model, context: 32, backend: {backend}}}}}"
    keys = released_keys(tmp_path) | {"scales": scales}
    keys.pop("variants")
    resolution = resolved(tmp_path, "fp8, swa, released", **keys)
    assert chosen(resolution) == ["window: 16", "none"]
    assert cache(resolution.entries[0]) == cache(resolution.entries[1])
    assert "released at scale" in resolution.warnings[0]


@pytest.mark.parametrize(
    ("variants", "keys", "message"),
    [
        (
            "mha, {name: x, window: match}",
            {"match": "none"},
            "needs the suite's key `match: cache`",
        ),
        ("{name: x, window: match}, mha", {}, "window: the baseline sets the cache"),
        ("mha, {name: x, layers: [swa, mla]}", {}, "both latent and window are free"),
        ("mha, {name: mla, latnet: 3}", {}, 'did you mean "latent"'),
        ("mha, {name: x, window: match, sinks: 4, kv_heads: 3}", {}, "does not divide 4 heads"),
        ("mqa, {name: x, evict: h2o, every: 999}", {}, "its cache is the same at every size"),
        ("mha, mla", {"match": "[cache, size]"}, "must be 'cache' or 'parameters'"),
        (
            "mha, mla",
            {"scales": "{a: {layers: 1, width: 8, heads: 1, context: 8, variants: mla}}"},
            "mha is skipped",
        ),
    ],
)
def test_mistakes_are_named(tmp_path, variants, keys, message):
    with pytest.raises(InputError, match=message):
        resolved(tmp_path, variants, **keys)


def test_an_encoder_has_no_cache_to_match(tmp_path):
    tasks = "{sub: {kind: synthetic, problem: sub, length: 6}}"
    resolution = resolved(tmp_path, "mha, mla, {name: x, kind: mla, latent: match}", tasks=tasks)
    assert chosen(resolution) == [None, None]
    assert [each.variant for each in resolution.skipped] == ["x", "x"]


def test_plan_says_what_was_chosen(tmp_path):
    suite = write_suite(tmp_path, variants="[gqa-2, mla, mha]", match="cache")
    done = cli("plan", suite, "--db", tmp_path / "q.db", "--format", "json")
    assert [row["matched"] for row in done.rows()] == ["none", "latent: 28", "none"]
    assert 'mla at scale "tiny": latent: 28 gives the cache of gqa-2.' in done.err
    assert 'warning: mha at scale "tiny": not matched' in done.err
