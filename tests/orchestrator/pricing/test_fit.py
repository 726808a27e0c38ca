"""`run` warns of what cannot fit in the words of `plan`, before it starts any job."""

import pytest

import qkvbench
from orchestrator.driver import launch
from tests.released_models import make_model, released_keys
from tests.suites import cli, write_suite

MEMORY = 2 * 10**9
CORPUS = "{text: {corpus: corpus.txt, test: test.txt}}"
UNFIT = {
    "a rank needs": {
        "scales": "{big: {layers: 24, width: 1024, heads: 4, context: 32}}",
    },
    "scoring it needs": {"tasks": "{text: {corpus: corpus.txt, long_contexts: 4e6}}"},
    "cannot be timed": {"decode": "{contexts: 1e6, batches: 64}"},
    "decode.memory is": {"decode": "{contexts: 64, memory: 3GB}"},
}


class StartedError(Exception):
    pass


@pytest.fixture(autouse=True)
def _small_machine_that_starts_nothing(monkeypatch):
    def start(*_):
        raise StartedError

    monkeypatch.setattr("workers.devices.hardware.total_memory_bytes", lambda _: MEMORY)
    monkeypatch.setattr("orchestrator.executors.in_process.InProcessExecutor.start", start)
    monkeypatch.setattr("orchestrator.executors.nodes.cpu_count", lambda: 1)
    monkeypatch.setattr(launch, "require_fit", lambda *_: None)


def warnings_of_both(folder, capsys, **keys):
    """Return the warnings about memory, which `plan` and `run` must both give."""
    suite = write_suite(folder, **{"variants": "[mha]", "seeds": "0"} | keys)
    planned = cli("plan", suite, "--db", folder / "r.db").err
    with pytest.raises(StartedError):
        qkvbench.run(suite, db=folder / "r.db", in_process=True)
    of_plan, of_run = (
        [line for line in text.splitlines() if line.startswith("warning") and " GB" in line]
        for text in (planned, capsys.readouterr().err)
    )
    assert of_run == of_plan
    return of_run


@pytest.mark.parametrize("words", UNFIT)
def test_run_warns_of_a_training_a_scoring_or_a_timing(tmp_path, capsys, words):
    (warning,) = warnings_of_both(tmp_path, capsys, **UNFIT[words])
    assert words in warning


def test_what_fits_gets_no_warning(tmp_path, capsys):
    assert warnings_of_both(tmp_path, capsys, decode="{contexts: 64}") == []


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"train": "{batch: 2e5, micro_batch: 2e5}"}, "scoring it needs"),
        (
            {
                "variants": "[mqa]",
                "tasks": CORPUS,
                "train": "{steps: 1, batch: 2e5, micro_batch: 2e5}",
            },
            "a rank needs",
        ),
    ],
    ids=["scoring", "recovery"],
)
def test_run_warns_of_a_released_model_s_jobs(tmp_path, capsys, keys, words):
    make_model(tmp_path / "model")
    keys = released_keys(tmp_path, **{"variants": "[released]"} | keys)
    (warning,) = warnings_of_both(tmp_path, capsys, **keys)
    assert words in warning
