"""Formats and eviction rules from plug-ins, as users check, run and store them."""

import pickle
from pathlib import Path

import pytest

from orchestrator.resolution.plugins import allow_stored, load_catalogue
from orchestrator.suite.settings import Scale
from tests.qkvbench.cli.test_check import check
from tests.suites import cli, run_here, select
from workers.errors import InputError
from workers.model.checks import CheckError, check_methods, require_passed_checks
from workers.spec.base import digest
from workers.spec.cache import CacheLayout
from workers.spec.model import ModelSpec
from workers.spec.variants import Catalogue

EXAMPLES = Path(__file__).parents[3] / "examples"
FORMAT = (EXAMPLES / "row_min_max.py").read_text()
RULE = (EXAMPLES / "fading_attention.py").read_text()
SHAPE = Scale.parse({"layers": 2, "width": 32, "heads": 2, "context": 64}).shape(256)


def model_with(source):
    catalogue = Catalogue()
    catalogue.add_plugin(source)
    keys = {"keep": 16, "evict": "fading"} if "Eviction" in source else {"cache": "min-max4"}
    return catalogue.resolve({"name": "mine"} | keys, SHAPE).model


def changed(source, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    return source


@pytest.mark.parametrize("file", ["row_min_max.py", "fading_attention.py"])
def test_the_examples_pass_every_check(file):
    done, rows = check(str(EXAMPLES / file))
    assert (done.status, [row["passed"] for row in rows.values()]) == (0, [True] * 4)


SHARED_RANGE = (
    "rows.aminmax(dim=-1, keepdim=True)",
    "[x.expand_as(rows[..., :1]) for x in rows.aminmax()]",
)
KEPT_ASIDE = (
    "        pairs = codes",
    "        self.last = rows.mean() + getattr(self, 'last', 0)\n        pairs = codes",
    "return ends[..., :1] +",
    "return self.last + ends[..., :1] +",
)
FAULTS = {
    "cache size": [(changed(FORMAT, "width // 2 + 4  #", "width // 2  #"), "count the scales")],
    "causality": [
        (changed(FORMAT, *SHARED_RANGE), "treat each row alone"),
        (changed(RULE, "return rows.row_state", "return rows.row_state.flip(0)"), "each sequence"),
    ],
    "packed decoding": [(changed(FORMAT, *SHARED_RANGE), "nothing but that row")],
    "cached decoding": [(changed(RULE, "fading ** len(ages)", "0.1"), "queries are split")],
    "hidden state": [
        (changed(FORMAT, *KEPT_ASIDE), "must lie in the bytes"),
        (
            changed(
                RULE,
                "return rows.row_state[..., 0]",
                "self.first = getattr(self, 'first', rows.keys[..., 0])\n        return self.first",
            ),
            "in `row_state`",
        ),
    ],
}


@pytest.mark.parametrize(
    ("name", "source", "advice"),
    [pytest.param(name, *each, id=name) for name, faults in FAULTS.items() for each in faults],
)
def test_a_faulty_method_fails_its_check_and_is_told_what_to_mend(name, source, advice):
    (found,) = (each for each in check_methods(model_with(source)) if each.check.endswith(name))
    assert found.passed is False
    assert advice in found.detail
    with pytest.raises(CheckError):
        require_passed_checks(model_with(source), "cpu")


@pytest.mark.parametrize("name", ["INT4", "h2o", "mqa", "released"])
def test_a_method_cannot_take_a_built_in_name(name):
    with pytest.raises(InputError, match="is taken"):
        model_with(changed(FORMAT, '"min-max4"', f'"{name}"'))


def test_two_versions_of_one_name_have_their_own_ids_and_bytes():
    first, second = map(model_with, (FORMAT, changed(FORMAT, "2 + 4  #", "2 + 6  #")))
    assert digest(first) != digest(second)
    sent = [pickle.loads(pickle.dumps(each)) for each in (first, second)]
    assert [each.cache_layout().slots[0].row_bytes(2) for each in sent] == [2 * 12, 2 * 14]


@pytest.mark.parametrize("source", [FORMAT, RULE], ids=["format", "rule"])
def test_a_stored_method_is_read_without_running_and_runs_once_trusted(
    source, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    model = model_with(source)
    layout, size = model.cache_layout().model_dump_json(), model.cache_layout().stored_bytes(64)
    monkeypatch.setattr("workers.spec.plugin._allowed", set())
    stored = ModelSpec.model_validate(model.model_dump(mode="json"))
    assert digest(stored) == digest(model)
    assert "import" not in layout
    assert CacheLayout.model_validate_json(layout).stored_bytes(64) == size
    with pytest.raises(InputError, match="comes from a store"):
        stored.cache_layout()
    with pytest.raises(InputError, match="--trust-code"):
        allow_stored(stored, trust_code=False)
    allow_stored(stored, trust_code=True)
    assert stored.cache_layout().stored_bytes(64) == size


def test_a_rule_under_cache_is_told_where_it_belongs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    catalogue = load_catalogue([EXAMPLES / "fading_attention.py"])
    with pytest.raises(InputError, match="a rule under `evict`"):
        catalogue.design({"name": "x", "cache": "fading"})


def test_a_trained_model_is_scored_with_both_examples_and_loads_again(tmp_path):
    done = run_here(
        tmp_path,
        plugins=f"[{EXAMPLES / 'row_min_max.py'}, {EXAMPLES / 'fading_attention.py'}]",
        variants="[mha, {name: both, cache: min-max4, keep: 8, evict: fading}]",
        seeds="[0]",
    )
    assert done.status == 0, done.err
    query = "SELECT run_id, loss, cache_bytes FROM results ORDER BY variant"
    (run, loss, size), (_, whole_loss, whole_size) = select(tmp_path, query)
    assert loss != whole_loss
    assert size < whole_size
    assert cli("generate", run, "The", "--db", tmp_path / "r.db").status == 0
