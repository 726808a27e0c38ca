import re
from pathlib import Path

import pytest

from orchestrator.store.query import run_query
from orchestrator.suite import (
    DecodeSettings,
    Scale,
    Suite,
)
from tests.suites import DECODE, cli, run_here
from workers.spec.resources import Resources
from workers.spec.settings import TASK_KINDS, TrainSettings
from workers.spec.variants import ALIASES, BUILTIN_NAMES, KINDS

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path.read_text("utf-8") for path in (ROOT / "docs").glob("*.md")}


def examples(language):
    return [
        block
        for page in PAGES.values()
        for block in re.findall(f"```{language}\n(.*?)```", page, re.DOTALL)
    ]


def undocumented(page, names):
    return [name for name in names if not re.search(f"`{re.escape(name)}[`:]", PAGES[page])]


@pytest.mark.parametrize("suite", examples("yaml"), ids=lambda text: text[:12])
def test_every_suite_example_plans(suite, tmp_path):
    (tmp_path / "example.yaml").write_text(suite, "utf-8")
    assert cli(
        "plan", tmp_path / "example.yaml", "--db", tmp_path / "r.db", "--format", "json"
    ).rows()


def test_every_query_example_gives_rows_and_every_column_is_described(tmp_path):
    run_here(tmp_path, seeds="0", decode=DECODE)
    db = str(tmp_path / "r.db")
    assert [bool(run_query(db, sql)[1]) for sql in examples("sql")] == [True] * 3
    for view in ("results", "decode_results"):
        assert undocumented("database", run_query(db, f"SELECT * FROM {view}")[0]) == []


def test_every_key_variant_and_setting_is_described():
    sections = Suite, Scale, TrainSettings, DecodeSettings, Resources
    assert undocumented("suites", [key for each in sections for key in each.model_fields]) == []
    assert undocumented("tasks", [*TASK_KINDS]) == []
    keys = [key for each in TASK_KINDS.values() for key in each.model_fields]
    assert undocumented("tasks", keys) == []
    names = [name.replace("gqa-2", "gqa-G") for name in (*BUILTIN_NAMES, *ALIASES)]
    settings = [key for spec in KINDS.values() for key in spec.model_fields]
    assert undocumented("variants", names + settings) == []
