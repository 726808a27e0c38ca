from tests.support import model_spec
from workers.model.costs import costs, timed_batch
from workers.spec.jobs import TimingJob
from workers.timing.bench import DecodeBenchmark


def test_fitted_matrices_take_their_share_of_a_timing_s_memory():
    spec = model_spec({"cache": "fit3"})
    layout = spec.cache_layout()
    memory = 4 * costs(spec).parameters_at(64) + layout.shared_bytes() + layout.stored_bytes(64)
    job = TimingJob.model_construct(memory=memory, dtype="float32")
    bench = DecodeBenchmark(spec, 64, timed_batch(job, spec, 64, 100), "cpu", "float32")
    assert bench.weight_bytes + bench.cache.measured_bytes() == memory
