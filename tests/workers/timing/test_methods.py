import pytest

from tests.support import model_spec
from workers.timing.bench import DecodeBenchmark


@pytest.mark.parametrize("method", [{"recent": 4}, {"keep": 16, "evict": "h2o"}], ids=str)
def test_a_method_is_timed_in_plain_torch_with_the_bytes_that_it_declares(method):
    spec = model_spec({"cache": "int4"} | method)
    bench = DecodeBenchmark(spec, 64, 2, "cpu", "float32")
    bench.prepare_decoding()
    assert bench.decoding.kernel == "plain"
    bench.cache.length -= 1
    assert bench.decoding.step().isfinite().all()
    assert bench.cache.measured_bytes() == 2 * spec.cache_layout().stored_bytes(64, 4)
