from tests.support import model_spec
from workers.model.costs import costs
from workers.timing.bench import DecodeBenchmark


def test_a_step_after_a_compression_is_counted_with_the_rows_that_it_reads():
    spec, whole = model_spec({"keep": 16, "every": 60, "evict": "keydiff"}), model_spec()
    bench = DecodeBenchmark(spec, 64, 1, "cpu", "float32")
    bench.prepare_decoding()
    rows = bench.cache.tiers[0].count
    assert rows == 16 + 4
    assert spec.cache_layout().read_bytes(64) == whole.cache_layout().read_bytes(rows)
    assert costs(spec).decode_macs(64) == costs(whole).decode_macs(rows)
