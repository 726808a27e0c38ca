"""`--suite`, `--task`, `--scale` and `--metric` of the commands that read, on the example."""

import csv
import re

import pytest

import qkvbench
from orchestrator.store.example import example_store
from tests.suites import cli


@pytest.mark.parametrize("command", ["report", "results"])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--task sub --scale images", 'task "sub" has results only with .* scale lists'),
        ("--suite study --task sub", "only with suite study-encoders"),
        ("--suite study-speed --task code", 'suite "study-speed" has results only with scale'),
        ("--suite study --scale tiny", 'scale "tiny" has results only with suite study-scales'),
        ("--task cod", 'did you mean "code"'),
        ("--task sub --metric kl", "choose from accuracy, sequence_accuracy, loss"),
    ],
)
def test_a_choice_that_matches_nothing_is_refused_with_what_exists(
    command, flags, words, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    done = cli(command, "--example", *flags.split())
    assert (done.status, done.out, list(tmp_path.iterdir())) == (2, "", [])
    assert re.search(words, done.err)


@pytest.mark.parametrize("form", ["table", "json", "latex"])
def test_timings_that_do_not_exist_are_refused_with_those_that_do(form):
    done = cli("results", "--example", "--decode", "--task", "sub", "--format", form)
    assert (done.status, done.out, "study-speed" in done.err) == (2, "", True)


def test_a_task_keeps_only_the_timings_of_its_own_models(tmp_path):
    flags = "--task", "sub", "--figure-format", "none", "-o", tmp_path / "r.html"
    assert cli("report", "--example", *flags).status == 0
    sections = re.findall("<h2>(.*?)</h2>", (tmp_path / "r.html").read_text("utf-8"))
    assert sections == ["study-encoders: task sub at scale lists"]
    titles = re.findall("^study.*", cli("results", "--example", "--task", "sub").out, re.MULTILINE)
    assert titles == sections


def test_the_report_answers_in_the_chosen_metric(tmp_path):
    place = "--task", "wikitext", "--scale", "smollm2-135m-recovered"
    assert (
        cli("report", "--example", *place, "--metric", "KL", "-o", tmp_path / "r.html").status == 0
    )
    (path,) = tmp_path.glob("r-figures/*kl-against-cache.csv")
    drawn = {row["variant"]: float(row["mean"]) for row in csv.DictReader(path.open())}
    sql = "SELECT variant, AVG(kl) FROM results WHERE selected AND task = 'wikitext' "
    sql += "AND scale = 'smollm2-135m-recovered' GROUP BY variant"
    assert drawn == pytest.approx(dict(qkvbench.query(sql, db=example_store()).to_numpy()))


@pytest.mark.parametrize("width", ["3.25", "1in", "wide", "1e9pt"])
def test_a_figure_s_width_needs_a_unit_and_room_for_a_plot(width, tmp_path):
    done = cli("report", "--example", "--figure-width", width, "-o", tmp_path / "r.html")
    assert (done.status, "such as 3.25in" in done.err) == (2, True)


def test_figures_for_print_are_refused_a_folder_that_latex_cannot_name(tmp_path, monkeypatch):
    monkeypatch.setattr("dashboard.report.document.ReportDocument.add", lambda *_: None)
    output = tmp_path / "budget-50%.html"
    done = cli("report", "--example", "--figure-width", "column", "--output", output)
    assert (done.status, "--figures" in done.err, output.exists()) == (2, True, False)
