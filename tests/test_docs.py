import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

import qkvbench
from dashboard.views.sql import MAX_MIB, MAX_ROWS
from orchestrator.store.example import example_store
from orchestrator.store.query import run_query
from orchestrator.suite.settings import DecodeSettings, ReleasedScale, Scale, Suite
from qkvbench.cli import app
from tests.released_models import hub_models, make_stand_ins
from tests.servers import PASSWORD
from tests.suites import DECODE, cli, rows_of, write_suite
from workers.spec.resources import Resources
from workers.spec.retrieval import RetrievalTest
from workers.spec.settings import TASK_KINDS, DownstreamTest, PassKeyTest, TextTest, TrainSettings
from workers.spec.variants import ALIASES, BUILTIN_NAMES, KINDS, WholeModel

ROOT = Path(__file__).parents[1]
PATHS = {path.stem: path for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
PAGES = {name: path.read_text("utf-8") for name, path in PATHS.items()}


def prose(page):
    return re.sub("```.*?```", "", page, flags=re.DOTALL)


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
    if hub_models(suite):
        make_stand_ins(tmp_path, suite)
    (tmp_path / "example.yaml").write_text(suite, "utf-8")
    assert cli(
        "plan", tmp_path / "example.yaml", "--db", tmp_path / "r.db", "--format", "json"
    ).rows()


def test_every_query_example_gives_rows_and_every_column_is_described(tmp_path, new_store):
    db, train = new_store(), "{steps: 3, batch: 2, lr: [1e-3, 1e25]}"
    suite = write_suite(tmp_path, seeds="0", train=train, decode=DECODE)
    assert cli("run", suite, "--in-process", "--db", db).status == 0
    assert {bool(rows_of(db, sql)) for sql in examples("sql")} == {True}
    for view in ("results", "decode_results", "serving_results", "downstream_results"):
        assert undocumented("database", qkvbench.query(f"SELECT * FROM {view}", db=db)) == []
    compared = qkvbench.query("SELECT * FROM comparisons", db=db)
    assert undocumented("database", {re.sub("_(low|high)$", "", name) for name in compared}) == []


def test_every_query_example_runs_on_the_shipped_study_within_the_console_s_limits():
    shown = [
        words[1] for words in commands() if words[0] == "query" and "SELECT" in str(words[1:2])
    ]
    for sql in (*examples("sql"), *shown):
        _, rows = run_query(example_store(), sql, 60, MAX_ROWS, max_bytes=MAX_MIB * 2**20)
        assert rows or "'failed'" in sql, sql


def test_the_role_for_a_dashboard_reads_what_is_made_later_and_writes_nothing(postgres):
    import psycopg

    db, (grants,) = postgres.new_database(), examples("pgsql")
    postgres.execute(db, f"CREATE ROLE manual LOGIN PASSWORD '{PASSWORD}'")
    postgres.execute(db, grants.replace("reader", "manual"))
    assert cli("migrate", "--db", db).status == 0
    as_reader = db.replace("owner", "manual")
    assert run_query(as_reader, "SELECT COUNT(*) FROM results")[1] == [(0,)]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        postgres.execute(as_reader, "DELETE FROM jobs")


def commands():
    """In a shell block, where a quoted argument may span lines, or in the text."""
    lines = re.findall(r'(?:"[^"]*"|[^"\n])+', "".join(examples("sh")))
    lines += [code for page in PAGES.values() for code in re.findall(r"`([^`]+)`", prose(page))]
    found = (re.match(r"(?:\.venv/bin/)?qkvbench\s(.+)", line, re.DOTALL) for line in lines)
    return sorted({tuple(shlex.split(each[1], comments=True)) for each in found if each})


@pytest.mark.parametrize("words", commands(), ids=" ".join)
def test_every_command_and_flag_that_is_shown_exists(words):
    shown = cli(*[word for word in words[:1] if not word.startswith("-")], "--help")
    assert shown.status == 0
    flags = {word.partition("=")[0] for word in words if word.startswith("--")}
    assert flags <= set(re.findall(r"--[\w-]+", shown.out))


def test_every_command_and_flag_is_described():
    manual = "".join(PAGES.values())
    for name, command in get_command(app).commands.items():
        flags = [flag for each in command.params for flag in each.opts if flag.startswith("--")]
        assert re.search(f"`{name}[ `]", PAGES["suites"]), name
        assert [flag for flag in flags if not re.search(f"{flag}(?![\\w-])", manual)] == []


def test_every_link_leads_to_a_file_and_a_heading():
    for name, page in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            path = PATHS[name].parent / target if target else PATHS[name]
            assert path.exists(), (name, target)
            if anchor:
                headings = re.findall(r"^#+ (.+)", prose(path.read_text("utf-8")), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
                ]
                assert anchor in slugs, (name, target, anchor)


def test_every_key_variant_and_setting_is_described():
    sections = Suite, Scale, ReleasedScale, TrainSettings, DecodeSettings, Resources
    assert undocumented("suites", [key for each in sections for key in each.model_fields]) == []
    assert undocumented("tasks", [*TASK_KINDS]) == []
    keys = [
        key
        for each in (*TASK_KINDS.values(), TextTest, DownstreamTest, PassKeyTest)
        for key in each.model_fields
    ]
    assert undocumented("tasks", keys) == []
    assert undocumented("long-contexts", RetrievalTest.model_fields) == []
    names = [
        name.replace("cla-2", "cla-N").replace("a-2", "a-G") for name in (*BUILTIN_NAMES, *ALIASES)
    ]
    settings = [key for spec in (*KINDS.values(), WholeModel) for key in spec.model_fields]
    assert undocumented("variants", names + settings) == []
