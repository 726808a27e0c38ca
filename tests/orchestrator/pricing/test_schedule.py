"""The elapsed time and the cost that `plan` gives, against schedules worked by hand."""

import math
from fractions import Fraction
from pathlib import Path

import pytest

import qkvbench
from orchestrator.pricing.schedule import Round, elapsed_hours
from tests.suites import cli, run_here, write_suite

ROOT = Path(__file__).parents[3]
ONE = Fraction(1)
LARGE = {
    "variants": "[mha]",
    "seeds": "0",
    "scales": "[paper-300m]",
    "train": "{tokens: 1e9, batch: 64}",
    "tasks": "{text: {corpus: 'hf:nobody/nothing'}}",
    "resources": "{gpus: 1}",
}


@pytest.mark.parametrize(
    ("jobs", "devices", "hours"),
    [
        ([(5, 2, 1)], 2, 6),  # three waves, the last with one job
        ([(1, 10, 1), (4, 1, 1)], 100, 10),  # the longest job
        ([(2, 3, 1), (3, 2, 1)], 2, 7),  # 3 + 2 + 2 beside 3 + 2
        ([(3, 1, 4)], 7, 3),  # three devices stay idle
        ([(1, 5, 1), (1, 4, 4), (3, 1, 1)], 4, 10),  # the short jobs wait behind the wide one
        ([(3, 1, Fraction(1, 2))], 1, 2),  # two at a time on a CPU
        ([(0, 9, 1)], 1, 0),
    ],
)
def test_jobs_start_longest_first_and_in_order(jobs, devices, hours):
    rounds = [Round(count, each, Fraction(width)) for count, each, width in jobs]
    assert elapsed_hours(rounds, devices) == hours


def test_a_round_waits_for_all_that_it_follows():
    slow, fast = Round(1, 5, ONE), Round(2, 1, ONE)
    rounds = [slow, fast, Round(2, 1, ONE, [fast]), Round(3, 2, ONE, [slow, fast])]
    assert [elapsed_hours(rounds, n) for n in (1, 2, math.inf)] == [15, 9, 7]


@pytest.mark.parametrize(
    ("overrides", "devices", "waves", "jobs"),
    [
        (["seeds=[0, 1, 2]"], 2, (2, 2), (3, 3)),
        (["seeds=[0, 1, 2]", "resources.gpus=4"], 11, (2, 2), (12, 12)),
        # Three rates at once, up to five more one by one, and then the two other seeds.
        (["seeds=[0, 1, 2]", "train.lr=auto"], 8, (2, 7), (5, 10)),
        (["seeds=[0, 1, 2]", "train.lr=auto"], 2, (3, 8), (5, 10)),
        # The format shares MHA's weights. Six seeds, and then two more three times.
        (["seeds.within=1", "variants=[mha, int8]"], 4, (2, 5), (6, 12)),
    ],
    ids=str,
)
def test_a_suite_takes_its_waves_of_jobs(tmp_path, overrides, devices, waves, jobs):
    planned = qkvbench.plan(
        write_suite(tmp_path, **LARGE),
        overrides=overrides,
        db=tmp_path / "r.db",
        device="H100",
        devices=devices,
        rate=2.5,
    )
    hours, (total,) = planned.rows.job_hours[0], planned.totals.itertuples()
    elapsed = total.elapsed_hours_least, total.elapsed_hours_most
    assert elapsed == pytest.approx([hours * n for n in waves], rel=0.01)
    used = total.device_hours_least, total.device_hours_most
    assert used == pytest.approx([hours * n for n in jobs], rel=0.01)
    assert total.cost_most == pytest.approx(2.5 * devices * hours * waves[1], rel=0.01)


def test_the_table_fits_a_terminal_and_counts_jobs_whose_data_is_not_there(tmp_path):
    flags = "--device", "H100", "--set", "train.lr=auto", "--devices", 8, "--rate", 2
    done = cli("plan", "paper-300m", "--db", tmp_path / "r.db", *flags)
    assert max(map(len, done.out.splitlines())) <= 80
    assert "mha 306M 160 MiB 4,239 3 to 8 17 hours 38.6 GB" in " ".join(done.out.split())
    assert "24 of 24 training jobs" in done.err
    assert "On 8 H100s, what is left takes about" in done.err
    assert "At 2 an hour for each, that costs about" in done.err


def test_names_stay_text_in_a_plan_for_latex(tmp_path):
    tasks = "{my_text: {corpus: 'hf:nobody/nothing'}}"
    keys = LARGE | {"variants": "[{name: my_mla, kind: mla}]", "tasks": tasks}
    flags = "--db", tmp_path / "r.db", "--device", "H100", "--format", "latex"
    out = cli("plan", write_suite(tmp_path, **keys), *flags).out
    assert r"task my\_text" in out
    assert out.count("_") == out.count(r"\_")


def test_only_the_jobs_that_are_left_are_charged(tmp_path):
    run_here(tmp_path, variants="[mha]", seeds="0", resources="{device: cpu, cpus: 1}")
    suite, db = tmp_path / "suite.yaml", tmp_path / "r.db"
    assert qkvbench.plan(suite, db=db, rate=1).totals.cost_most[0] == 0
    more = qkvbench.plan(suite, db=db, overrides=["seeds=[0, 1]"], rate=1)
    assert more.totals.cost_most[0] == pytest.approx(more.rows.job_hours[0], rel=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--devices", 4, "--set", "resources.gpus=8"], "a job takes 8 GPUs, so 4 cannot run it"),
        (["--devices", 0], "a whole number from 1 up"),
        (["--rate", "nan"], "above 0"),
        (["--rate", -1], "above 0"),
    ],
    ids=str,
)
def test_an_impossible_price_is_refused(tmp_path, flags, message):
    suite = write_suite(tmp_path, **LARGE)
    done = cli("plan", suite, "--db", tmp_path / "r.db", "--device", "H100", *flags)
    assert (done.status, message in done.err) == (2, True)


def test_a_price_says_when_it_rests_on_a_plugins_count(tmp_path):
    done = cli("plan", ROOT / "examples/smeared_keys.yaml", "--db", tmp_path / "r.db")
    assert "of smeared-keys and smeared-4 rest on a plug-in's own `mixing_macs`" in done.err


def test_tokens_become_steps_before_images_are_fetched(tmp_path):
    keys = {
        "tasks": "{t: {kind: images, dataset: mnist, patch: 7}}",
        "train": "{tokens: 1e5, batch: 10}",
    }
    rows = qkvbench.plan(write_suite(tmp_path, **keys), db=tmp_path / "r.db").rows
    assert set(rows.steps) == {math.ceil(1e5 / (10 * 17))}  # 16 patches, and the class token


@pytest.mark.parametrize(("gpus", "is_said"), [(0.25, True), (1, False)])
def test_a_price_says_that_it_ignores_the_sharing_of_a_gpu(tmp_path, gpus, is_said):
    suite = write_suite(tmp_path, resources=f"{{gpus: {gpus}}}")
    remarks = qkvbench.plan(suite, db=tmp_path / "r.db", device="H100", rate=2).remarks
    assert any("share a GPU" in each for each in remarks) == is_said
