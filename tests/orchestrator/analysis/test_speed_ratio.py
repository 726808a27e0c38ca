import math
import re
from dataclasses import MISSING, fields
from statistics import median

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import qkvbench
from orchestrator.analysis.speed_ratio import ratio_in_words, speed_ratio, speed_verdict
from orchestrator.store.reader import DecodeResult, paired_with
from tests.dashboard.drawing import Drawn
from tests.suites import cli, write_suite
from workers.timing.cell import CellTimer

DRIFT = np.array([1, 2, 1.4, 3, 1.1])


def ratio_of(own, other):
    """Each turn has one step, so a speed is one over the median turn."""
    blank = {each.name: None for each in fields(DecodeResult) if each.default is MISSING}
    cells = [
        DecodeResult(**blank | {"variant": n, "tokens_per_second": 1 / median(t)}, turns=t)
        for n, t in enumerate((own, other))
    ]
    return speed_ratio(paired_with(cells, 1)[0])


@settings(max_examples=100)
@given(st.lists(st.tuples(st.floats(1, 3), st.floats(0.8, 1.2)), min_size=1, max_size=8))
def test_a_ratio_and_its_verdict_agree_with_the_two_speeds(turns):
    own, other = [drift * factor for drift, factor in turns], [drift for drift, _ in turns]
    found, quotient = ratio_of(own, other), median(other) / median(own)
    assert found.mean == pytest.approx(quotient)
    assert speed_verdict(found) != ("slower" if found.mean >= 1 else "faster")


def test_a_drifting_machine_cancels_out_of_the_paired_interval():
    own = DRIFT * np.array([0.8, 0.81, 0.79, 0.8, 0.82])
    found = ratio_of(own, DRIFT)
    interval = stats.ttest_rel(np.log(DRIFT), np.log(own)).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(map(math.exp, interval)))
    assert ratio_in_words(found, "b") == "faster than b (1.27 times, 95% interval 1.22 to 1.27)"


@pytest.mark.parametrize(
    ("own", "words"),
    [((0.6, 1.1, 0.8), "not distinguishable"), ((0.5,), "no interval"), ((2, 2.1, 2), "slower")],
)
def test_only_an_interval_calls_a_variant_faster_or_slower(own, words):
    said = ratio_in_words(ratio_of(own, (1,) * len(own)), "b")
    assert (words in said, "faster" in said) == (True, False)


@pytest.mark.parametrize(("noise", "turns"), [(0.0001, 2), (0.3, 5)])
def test_turns_are_added_until_the_ratio_is_narrow(tmp_path, new_store, monkeypatch, noise, turns):
    def steps(timer, _bench):
        is_mha = timer.spec.pattern[0].kv_heads is None
        turn = len(timer.steps) - 1
        return [DRIFT[turn] * (1 if is_mha else 0.5 * (1 + noise * (-1) ** turn))]

    monkeypatch.setattr(CellTimer, "_burst", steps)
    db, decode = new_store(), "{contexts: 8, turns: 2, max_turns: 5, prefill: false}"
    suite = write_suite(tmp_path, seeds="0", decode=decode)
    assert cli("run", suite, "--in-process", "--db", db).status == 0
    _, cell = cli("results", "--decode", "--db", db, "--format", "json").rows()
    assert cell["turns"] == turns
    assert cell["speed_ratio_low"] < 2 < cell["speed_ratio_high"]
    assert qkvbench.compare(db=db).speed_ratio[1] == cell["speed_ratio"]
    inverse = qkvbench.compare(db=db, baseline="q-mqa").speed_ratio[0]
    assert inverse == pytest.approx(1 / cell["speed_ratio"])
    shown = re.findall(r"[\d.]+", Drawn("speed", db).rows[1]["speed ratio"])
    stored = [cell[f"speed_ratio{end}"] for end in ("", "_low", "_high")]
    assert list(map(float, shown)) == pytest.approx(stored, abs=0.005)
