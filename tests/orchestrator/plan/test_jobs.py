from pathlib import Path

import pytest

from orchestrator.plan.jobs import make_plan
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.suite.loading import load_suite
from tests.suites import DECODE, cli, write_suite
from workers.spec.jobs import Hardware

CPU = Hardware(device="cpu", name="a processor", threads=2, torch="2.13.0")
THREE, TWO, ONE = 792_689_901_568, 749_740_228_608, 706_790_555_648
# Parameters, cache bytes a token and forward MACs, from the code of arXiv 2606.04032.
PAPER_300M = {
    "mha": (305_534_976, 81_920, THREE),
    "q-k=v": (284_542_976, 40_960, TWO),
    "q=k-v": (284_542_976, 81_920, TWO),
    "q=k=v": (263_550_976, 40_960, ONE),
    "gqa-4": (274_046_976, 20_480),
    "mqa": (266_174_976, 5_120),
    "q-gqa-4": (268_798_976, 10_240),
    "q-mqa": (264_862_976, 2_560),
}
PAPER_1_2B = {
    "mha": (1_215_102_976,),
    "q-k=v": (1_122_783_232,),
    "gqa-8": (1_076_623_360,),
    "mqa": (1_036_233_472,),
    "q-gqa-8": (1_053_543_424,),
    "q-mqa": (1_033_348_480,),
}


def plan(folder, hardware=CPU, **keys):
    file = load_suite(write_suite(folder, **keys))
    return make_plan(file.suite, resolve_entries(file), lambda _: hardware)


def run_ids(*args, **keys):
    return {run.job.id for run in plan(*args, **keys).runs}


@pytest.mark.parametrize(
    ("scale", "table"), [("paper-300m", PAPER_300M), ("paper-1.2b", PAPER_1_2B)]
)
def test_plan_gives_the_paper_s_figures(tmp_path, scale, table):
    path = write_suite(
        tmp_path, variants=f"[{', '.join(table)}]", scales=f"[{scale}]", tasks="none"
    )
    rows = cli("plan", path, "--db", tmp_path / "r.db", "--format", "json").rows()
    assert [row["variant"] for row in rows] == list(table)
    for row, expected in zip(rows, table.values(), strict=True):
        assert (row["parameters"], row["cache_bytes_per_token"], row["macs"])[
            : len(expected)
        ] == expected
    assert not (tmp_path / "r.db").exists()


def test_plan_allocates_no_weights(tmp_path):
    scales = "{huge: {layers: 100, width: 65536, heads: 512, context: 8192}}"
    (entry,) = plan(tmp_path, variants="[mha]", scales=scales, tasks="none").entries
    assert entry.costs.parameters > 5e12


def test_labels_paths_and_placement_are_no_part_of_a_job_s_id(tmp_path):
    before = run_ids(tmp_path)
    (tmp_path / "moved.txt").write_bytes((tmp_path / "corpus.txt").read_bytes())
    assert before == run_ids(
        tmp_path,
        CPU.replace(device="cuda", threads=1),
        name="other",
        variants="[gqa-4, {name: mine, share: kv, kv_heads: 1}]",
        tasks="{renamed: {corpus: moved.txt}}",
        train="{steps: 4, batch: 4, lr: 0.005, micro_batch: 1, precision: float32, clip: 1.0}",
    )


def test_editing_the_corpus_or_a_plugin_under_the_same_name_makes_new_jobs(tmp_path):
    source = (Path(__file__).parents[3] / "examples" / "smeared_keys.py").read_text()
    keys = {"plugins": "[mine.py]", "variants": "[mha, smeared-keys]", "seeds": "0"}
    (tmp_path / "mine.py").write_text(source)
    first = run_ids(tmp_path, **keys)
    (tmp_path / "mine.py").write_text(source, "utf-8-sig", newline="\r\n")
    assert run_ids(tmp_path, **keys) == first
    (tmp_path / "mine.py").write_text(source.replace("softmax(0)", "sigmoid()"))
    assert len(run_ids(tmp_path, **keys) - first) == 1
    (tmp_path / "corpus.txt").write_text(
        (tmp_path / "corpus.txt").read_text().replace("dog", "cat", 1)
    )
    assert not run_ids(tmp_path, **keys) & first


@pytest.mark.parametrize(
    "keys",
    [
        {"train": "{steps: 5, batch: 4, lr: 5e-3}"},
        {"train": "{steps: 4, batch: 4, lr: 5e-3, precision: bfloat16}"},
        {"train": "{steps: 4, batch: 4, lr: 1e-3}"},
        {"tasks": "{text: {corpus: corpus.txt, holdout: {fraction: 0.1}}}"},
        {"scales": "{tiny: {layers: 2, width: 32, heads: 4, context: 32, style: gpt2}}"},
        {"match": "parameters"},
    ],
    ids=str,
)
def test_unlike_things_are_another_comparison(tmp_path, keys):
    usual, other = ({run.comparison for run in plan(tmp_path, **each).runs} for each in ({}, keys))
    assert len(usual) == len(other) == 1
    assert usual != other


def test_a_gpu_means_bfloat16_and_a_timing_belongs_to_its_hardware(tmp_path):
    others = [{}, {"device": "cuda"}, {"name": "another"}, {"threads": 4}, {"torch": "2.14.0"}]
    plans = [plan(tmp_path, CPU.replace(**changes), decode=DECODE) for changes in others]
    assert len({each.timings[0].job.id for each in plans}) == len(others)
    assert (plans[0].runs[0].job.recipe.dtype, plans[0].timings[0].job.dtype) == ("float32",) * 2
    assert (plans[1].runs[0].job.recipe.dtype, plans[1].timings[0].job.dtype) == ("bfloat16",) * 2


def test_match_resizes_the_ffn_to_the_baseline_s_parameters(tmp_path):
    mha, shared = plan(tmp_path, variants="[mha, q=k=v]", match="parameters").entries
    # Two projections of 32 × 32 are saved, and a unit of SwiGLU has 3 × 32 weights.
    assert (mha.model.shape.ffn, shared.model.shape.ffn) == (128, 128 + 21)
