from tests.support import BYTES, model_spec, train_job
from workers.spec.jobs import ConvertedWeights, ReleasedWeights, ScoreJob

# The ids that were stored in format 0003.
FLOAT32 = ["dec3d2", "be21ec", "8f1bb7", "ed0b31", "d8e921", "a5e807"]
BFLOAT16 = ["6e69b9", "bd7cb8", "360af2", "77a33f", "57514c", "319c70"]


def ids(dtype):
    model, small = model_spec(), model_spec("mqa")
    released = ReleasedWeights(model=model, fingerprint="f", location="", files="")
    converted = ConvertedWeights(
        released=released, model=small, corpus=BYTES, calibration_tokens=64, dtype=dtype
    )
    trained = train_job(model=small, dtype=dtype)
    recovered = trained.replace(start=converted)
    scored = (
        ScoreJob(model=each.model, weights=each, data=BYTES, context=32, dtype=dtype)
        for each in (trained, released, converted, recovered)
    )
    return [job.id[:6] for job in (trained, *scored, recovered)]


def test_only_the_bfloat16_runs_of_a_released_model_have_new_ids():
    assert ids("float32") == FLOAT32
    kept = [each in BFLOAT16 for each in ids("bfloat16")]
    assert kept == [True, True, False, False, False, False]
