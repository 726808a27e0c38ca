import pytest

from tests.support import model_spec
from workers.timing.bench import DecodeBenchmark


@pytest.mark.packed
@pytest.mark.parametrize("method", [{"recent": 4}, {"keep": 16, "evict": "h2o"}], ids=str)
def test_a_method_is_timed_on_the_fast_kernels_with_the_bytes_that_it_declares(method):
    spec = model_spec({"cache": "int4"} | method)
    bench = DecodeBenchmark(spec, 64, 2, "cpu", "float32")
    bench.prepare_decoding()
    assert bench.decoding.kernel == "numba"
    bench.cache.length -= 1
    assert bench.decoding.step().isfinite().all()
    assert bench.cache.measured_bytes() == 2 * spec.cache_layout().stored_bytes(64, 4)


@pytest.mark.parametrize("context", [62, 64])
def test_a_step_bears_its_share_of_the_evictions(context, monkeypatch):
    """On this clock a step takes a second, and one that evicts takes nine."""
    bench = DecodeBenchmark(model_spec({"keep": 16, "every": 4}), context, 1, "cpu", "float32")
    monkeypatch.setattr(bench, "_time_token", lambda number: 1 if number % 4 else 9)
    bench.prepare_decoding(plain=True)
    assert bench.time_step() == (1 + 1 + 1 + 9) / 4
