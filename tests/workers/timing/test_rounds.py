import statistics
from itertools import cycle
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from tests.support import model_spec, shape
from workers.data.inputs import Inputs
from workers.devices import ceilings
from workers.devices.hardware import probe
from workers.model.cache import storage_bytes
from workers.model.costs import costs
from workers.run import run_job
from workers.spec.base import digest
from workers.spec.events import Ceilings, TimedCell
from workers.spec.jobs import Placement, TimingJob
from workers.spec.variants import Catalogue
from workers.timing import rounds
from workers.timing.bench import DecodeBenchmark, needed_bytes
from workers.timing.cell import CellTimer
from workers.timing.memory import peak_allocated_bytes
from workers.timing.roofline import roofline


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr("workers.timing.cell.BURST_SECONDS", 0)


def run_round(models, device="cpu", **changes):
    settings = {"contexts": [200], "batches": [3], "dtype": "float32", "turns": 2, "prefill": True}
    job = TimingJob(models=models, **{**settings, "hardware": probe(device, 1), **changes})
    events = list(run_job(job, Placement(device=device), Inputs()))
    return [event for event in events if isinstance(event, TimedCell)], events[-1]


def test_measured_cache_bytes_equal_each_family_s_formula(device):
    # Elements for a layer and a sequence, with H = 4, d = 16, T = 200, a window and top-k of 20,
    # a latent of 8, and d_r = d_I = 8. The position table, made for 80 tokens, must grow.
    stored = {
        "mha": 2 * 4 * 16 * 200,
        "q-k=v": 4 * 16 * 200,
        "q=k-v": 2 * 4 * 16 * 200,
        "q-mqa": 16 * 200,
        "swa": 2 * 4 * 16 * 20,
        "mla": (8 + 8) * 200,
        "gta-2": (2 * 16 + 8) * 200,
        "dsa": (8 + 8 + 8) * 200,
        "kda": 4 * 16 * 16 + 3 * 3 * 4 * 16,
        "linear": 4 * 16 * 16 + 4 * 16,
    }
    read = stored | {"dsa": 8 * 200 + 20 * (8 + 8)}
    models = {name: model_spec(name, style="gpt2") for name in stored}
    cells, finished = run_round(list(models.values()), device)
    assert finished.status == "done", finished.error
    timings = {cell.model_id: cell.timing for cell in cells}
    for name, model in models.items():
        timing, weights = timings[digest(model)], 4 * (costs(model).parameters - 80 * 32)
        assert timing.cache_bytes == 4 * 3 * 2 * stored[name]
        assert timing.read_bytes == weights + 4 * 3 * 2 * read[name]
        assert timing.peak_bytes > timing.cache_bytes + weights


def test_the_figures_follow_from_the_kept_samples():
    (cell,), _ = run_round([model_spec()])
    timing, steps = cell.timing, [s for turn in cell.timing.samples["step"] for s in turn]
    low, median, high = statistics.quantiles(steps, method="inclusive")
    first_token = statistics.median(turn[0] for turn in timing.samples["prefill"])
    assert len(timing.samples["step"]) == 2
    assert timing.tokens_per_second == pytest.approx(3 / median)
    assert timing.spread == pytest.approx((high - low) / median)
    assert median < timing.step_seconds_p95 <= max(steps)
    assert timing.prefill_tokens_per_second == pytest.approx(3 * 200 / first_token)


@pytest.mark.parametrize(
    ("room", "first", "second"),
    [(3, ["abc"], ["cba"]), (2, ["ab", "c"], ["cb", "a"]), (0.5, "abc", "cba")],
)
def test_variants_that_fit_in_memory_together_alternate_in_a_turn(monkeypatch, room, first, second):
    models = {model_spec({"kind": "swa", "window": 200 + n}): x for n, x in enumerate("abc")}
    size, order = needed_bytes(next(iter(models)), 200, 3, "float32"), []
    monkeypatch.setattr(rounds, "free_memory_bytes", lambda: (room * size + 1) / rounds.HELD_SHARE)
    monkeypatch.setattr(CellTimer, "_burst", lambda cell, _: order.append(models[cell.spec]) or [1])
    run_round(list(models), prefill=False)
    assert "".join(order) == "".join(group * rounds.BURSTS for group in (*first, *second))


def test_a_model_that_fails_in_a_burst_stops_no_other(monkeypatch):
    def burst(cell, _):
        if cell.spec == models[0]:
            raise MemoryError("full")
        return [1.0]

    models = [model_spec("mha"), model_spec("mqa")]
    monkeypatch.setattr(CellTimer, "_burst", burst)
    (failed, timed), _ = run_round(models)
    assert (failed.status, failed.error, timed.status) == ("out_of_memory", "full", "done")
    assert timed.timing.samples["step"] == [[1.0] * rounds.BURSTS] * 2


def test_a_short_first_step_of_a_burst_is_not_kept(monkeypatch):
    monkeypatch.setattr("workers.timing.cell.BURST_SECONDS", 10)
    timer = CellTimer(None, None, 1, 1)
    assert timer._burst(Mock(time_step=Mock(side_effect=[9, 4, 5, 3, 1]))) == [4, 5, 3]
    assert timer._burst(Mock(time_step=Mock(side_effect=[11, 1]))) == [11]


def test_a_cell_that_does_not_fit_is_stored_as_such_and_the_rest_go_on(device):
    models = [model_spec("mha"), model_spec("swa")]
    cells, finished = run_round(models, device, contexts=[2**24, 64], batches=[256], prefill=False)
    assert [cell.status for cell in cells] == ["out_of_memory", "done", "done", "done"]
    assert finished.status == "done"


def test_a_round_refuses_other_hardware_than_its_id_names():
    cells, finished = run_round([model_spec()], hardware=probe("cpu", 1).replace(name="another"))
    assert (cells, finished.status) == ([], "failed")


def test_steps_are_timed_at_the_stated_depth_on_random_contents():
    bench = DecodeBenchmark(model_spec(), 300, 2, "cpu", "float32")
    bench.prepare_decoding()
    keys = bench.cache.layers[0]["key"]
    assert keys.std().item() == pytest.approx(1, abs=0.1)
    keys.zero_()
    bench.time_step()
    bench.time_step()
    assert keys.any(dim=(0, 1, 3)).nonzero().flatten().tolist() == [299]


@pytest.mark.parametrize("variant", ["mqa", "q-k=v", "mla"])
def test_a_step_never_expands_or_copies_the_cache(variant, device):
    bench = DecodeBenchmark(model_spec(variant), 32768, 2, device, "float32")
    assert 0 < bench.decoding_bytes() < 0.1 * bench.cache.measured_bytes()


def test_the_peak_sees_a_temporary(device):
    def work():
        kept = torch.ones(1024, device=device)
        torch.ones(2**20, device=device)
        return kept

    assert peak_allocated_bytes(work, device) == 4 * (1024 + 2**20)


def test_a_view_counts_as_its_whole_storage_and_a_storage_counts_once():
    buffer = torch.zeros(1000)
    assert storage_bytes([buffer[:1], buffer[5:7], torch.zeros(10)]) == 4040


@pytest.mark.parametrize(
    ("read_bytes", "macs", "expected"),
    [(80, 100, (0.8, "memory")), (10, 450, (0.9, "compute")), (20, 50, (0.2, "overhead"))],
)
def test_the_floor_is_the_larger_of_reading_and_computing(read_bytes, macs, expected):
    assert roofline(Ceilings(50, 500), read_bytes, macs, seconds=2) == expected


def change_speed(monkeypatch, slowness, fast_steps=1):
    """Let each burst be so many times slower, with all steps at 0.8 of the roofline."""
    slowness, now = iter(slowness), Mock(slow=1)

    def measure():
        now.slow = next(slowness)
        return Ceilings(1e6 / now.slow, 1e12 / now.slow)

    def burst(cell, _):
        return [now.slow * cell.read_bytes / 8e5] * (fast_steps if now.slow == 1 else 1)

    monkeypatch.setattr(rounds, "gauge", lambda *_: measure)
    monkeypatch.setattr(CellTimer, "_burst", burst)


def test_a_fraction_holds_when_the_machine_changes_speed_within_a_round(monkeypatch):
    change_speed(monkeypatch, [1] + [1] * 2 * rounds.BURSTS + [3] * 2 * rounds.BURSTS)
    cells, _ = run_round([model_spec()], contexts=[100, 200], prefill=False)
    assert [cell.timing.roofline_fraction for cell in cells] == pytest.approx([0.8, 0.8])


def test_a_fraction_holds_when_the_fast_bursts_have_most_of_the_steps(monkeypatch):
    change_speed(monkeypatch, cycle([2, 2, 1]), fast_steps=4)
    (cell,), _ = run_round([model_spec()], prefill=False)
    assert cell.timing.roofline_fraction == pytest.approx(0.8)


def test_a_plugin_keeps_the_sizes_that_it_took_from_the_trained_context():
    source = (Path(__file__).parents[3] / "examples" / "smeared_keys.py").read_text()
    catalogue = Catalogue()
    catalogue.add_plugin(source.replace("self.taps", "(shape.context // 20)"))
    spec = catalogue.resolve("smeared-keys", shape(style="gpt2")).model
    assert DecodeBenchmark(spec, 400, 1, "cpu", "float32").cache.layers[0]["recent"].shape[2] == 3


def test_a_cpu_s_bfloat16_ceiling_is_no_lower_than_its_float32_one(monkeypatch):
    rates = {"float32": 100.0, "bfloat16": 3.0}  # as on a CPU that emulates bfloat16
    monkeypatch.setattr(ceilings, "_product_flops", lambda device, dtype: rates[dtype])
    assert ceilings.matrix_rate("cpu", "bfloat16") == 100.0
    assert ceilings.matrix_rate("cuda", "bfloat16") == 3.0


def test_at_equal_memory_each_model_decodes_the_sequences_that_fit():
    models = {name: model_spec(name, style="gpt2") for name in ("mha", "mqa", "swa")}
    memory = 600_000
    cells, finished = run_round(list(models.values()), memory=memory, batches=[20], prefill=False)
    assert finished.status == "done", finished.error
    mha, mqa, swa = cells
    for cell in (mha, mqa):
        used, each = cell.timing.weight_bytes + cell.timing.cache_bytes, cell.timing.cache_bytes
        assert used <= memory < used + each / cell.batch
        assert cell.timing.tokens_per_second == cell.batch / cell.timing.step_seconds_p50
    assert mha.batch < mqa.batch < swa.batch == 20
