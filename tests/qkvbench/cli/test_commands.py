import csv
import io
import re
import sys
from pathlib import Path

import pytest

from tests.suites import DECODE, cli, run_here, select, spawned, write_suite

EXAMPLE = Path(__file__).parents[3] / "examples" / "smeared_keys.py"
NAME = "=1+[red]x[/]|<b>_&%"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    done = run_here(folder, variants=f"[mha, {{name: '{NAME}', kv_heads: 1}}]", decode=DECODE)
    assert done.status == 0, done.err
    return folder


def results(folder, *flags):
    return cli("results", "--db", folder / "r.db", *flags)


def test_results_as_json_agree_with_the_stored_runs(folder):
    rows = results(folder, "--format", "json").rows()
    stored = select(folder, "SELECT loss FROM results")
    assert [row["variant"] for row in rows] == ["mha", NAME]
    assert rows[1]["quality"] == pytest.approx(2.718281828 ** (sum(stored[2:]) / 2))
    assert rows[1]["change"] == pytest.approx(100 * (rows[1]["quality"] / rows[0]["quality"] - 1))
    assert rows[1]["pareto"]
    speeds = select(
        folder, "SELECT tokens_per_second FROM decode_results WHERE batch = 2 ORDER BY position"
    )
    assert [row["decode_tokens_per_second"] for row in rows] == speeds
    assert len(results(folder, "--decode", "--format", "json").rows()) == 4


def test_a_name_stays_text_in_every_format(folder):
    assert NAME in results(folder).out
    assert (
        list(csv.DictReader(io.StringIO(results(folder, "--format", "csv").out)))[1]["variant"]
        == f"'{NAME}"
    )
    assert r"=1+\[red\]x\[/\]\|\<b\>\_\&%" in results(folder, "--format", "markdown").out
    latex = r"=1+{[}red{]}x{[}/{]}\textbar{}\textless{}b\textgreater{}\_\&\%"
    assert latex in results(folder, "--format", "latex").out


def test_query_keeps_repeated_columns_blobs_and_infinities_in_valid_json(folder):
    done = cli(
        "query",
        "SELECT 1 AS a, x'ff' AS a, 1e999 AS b",
        "--db",
        folder / "r.db",
        "--format",
        "json",
    )
    assert done.rows() == [{"a": 1, "a_": "ff", "b": "inf"}]


def test_the_store_can_come_from_the_environment(folder, monkeypatch):
    monkeypatch.setenv("QKVBENCH_DB", str(folder / "r.db"))
    assert cli("query", "SELECT COUNT(*) AS n FROM results", "--format", "csv").out == "n\n4\n"
    assert 'did you mean "small"' in cli("results", "--suite", "smal").err


@pytest.mark.parametrize("command", [["--help"], ["results"], ["query", "SELECT 1"]])
def test_reading_imports_neither_torch_nor_ray(folder, command, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    monkeypatch.setenv("QKVBENCH_DB", str(folder / "r.db"))
    done = spawned(*command)
    imported = set(re.findall(r"\| +(\w+)$", done.err, re.MULTILINE))
    assert done.status == 0
    assert "typer" in imported
    assert not imported & {"torch", "ray"}


def test_in_process_needs_neither_ray_nor_streamlit_nor_altair(tmp_path):
    hide = (
        "import sys; sys.modules.update(ray=None, streamlit=None, altair=None); del sys.argv[1:4]"
    )
    prefix = [sys.executable, "-c", f"{hide}; import qkvbench.__main__"]
    done = spawned(
        "run",
        write_suite(tmp_path, seeds="0"),
        "--in-process",
        "--db",
        tmp_path / "r.db",
        prefix=prefix,
    )
    assert done.status == 0, done.err
    assert select(tmp_path, "SELECT status FROM results") == ["done", "done"]


def test_init_writes_a_suite_that_plans_and_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("init").status == 0
    assert [row["jobs_left"] for row in cli("plan", "--format", "json").rows()] == [6] * 4
    Path("benchmarks.yaml").write_text("mine")
    assert cli("init").status == 2
    assert Path("benchmarks.yaml").read_text() == "mine"


def test_a_ready_suite_goes_by_its_name_unless_a_file_has_it(tmp_path, monkeypatch):
    def variants(suite):
        return [row["variant"] for row in cli("plan", suite, "--format", "json").rows()]

    monkeypatch.chdir(tmp_path)
    Path("recall").mkdir()
    assert cli("init", "mine.yaml", "--like", "recall").status == 0
    assert variants("recall") == variants("mine.yaml") == ["mha", "window-8"]
    write_suite(tmp_path).rename("synthetic")
    assert variants("synthetic") == ["mha", "q-mqa"]
    assert "the ready suites are anomaly, " in cli("plan", "recal").err
    assert 'did you mean "recall"' in cli("init", "--like", "recal").err


def test_check_takes_a_name_a_mapping_a_plugin_or_a_suite_s_variant(tmp_path):
    suite = write_suite(tmp_path, variants="[{name: Mine, layers: [linear, swa]}]")
    for arguments in (["Q-MQA"], ["{share: kv, window: 8}"], [EXAMPLE], ["mine", "--suite", suite]):
        assert [row["passed"] for row in cli("check", *arguments, "--format", "json").rows()] == [
            True
        ] * 6
    assert cli("check", "nothing-known").status == 2


def test_a_leaking_plugin_fails_check_and_its_jobs_but_no_others(tmp_path):
    leaking = EXAMPLE.read_text().replace("self.project.split(x)", "self.project.split(x.flip(1))")
    (tmp_path / "mine.py").write_text(leaking)
    checked = cli("check", "smeared-keys", "--plugin", tmp_path / "mine.py")
    assert checked.status == 1
    assert "leaks the future" in checked.out
    done = run_here(
        tmp_path, plugins="mine.py", variants="[mha, smeared-keys]", seeds="0", decode=DECODE
    )
    assert done.status == 1
    assert "leaks the future" in done.err
    for view in ("results", "decode_results"):
        found = select(tmp_path, f"SELECT DISTINCT variant, status FROM {view} ORDER BY variant")
        assert found == [("mha", "done"), ("smeared-keys", "failed")]


def test_any_name_prints_in_an_ascii_locale(tmp_path, monkeypatch):
    assert "Zoë 👩\u200d🔬" in run_here(tmp_path, name="Zoë 👩\u200d🔬", seeds="0").out
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "Zo\\xeb" in spawned("results", "--db", tmp_path / "r.db").out
