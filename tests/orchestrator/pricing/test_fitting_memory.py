from orchestrator.pricing.memory import scoring_bytes
from tests.support import model_spec
from workers.spec.data import LanguageData
from workers.spec.jobs import Calibration, Placement, ReleasedWeights, ScoreJob


def test_a_fit_of_the_whole_context_is_priced_at_that_length():
    data = LanguageData(fingerprint="", tokenizer="bytes", vocab=256)

    def needed(positions):
        model = model_spec("fit3", layers=48, context=2048, positions=positions)
        weights = ReleasedWeights(model=model, fingerprint="", location="", files="")
        job = ScoreJob(model=model, weights=weights, data=data, context=2048, dtype="float32")
        fitted = job.replace(calibration=Calibration(data=data, tokens=2048, context=2048))
        return scoring_bytes(fitted, Placement()) - scoring_bytes(job, Placement())

    assert needed("learned") > 3 * needed("rotary")
