import csv
import math
import re
from statistics import fmean
from xml.etree import ElementTree

import pytest
from PIL import Image

from benchmarks.synthetic_store import SyntheticSuite, make_store
from tests.dashboard.drawing import Drawn
from tests.dashboard.stores import SUITE, TASK, VARIANT, change, losses, rows, unfinish
from tests.orchestrator.latex.papers import compiled
from tests.suites import cli


@pytest.fixture(scope="module")
def report(real, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    done = cli("report", "--db", real, "-o", path, "--budget", "50%", "--published")
    assert done.status == 0, done.err
    return path


def files(report, pattern):
    return sorted(report.with_name("report-figures").glob(pattern))


def test_it_opens_offline_with_every_figure_and_every_name_as_text(report, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.context.set_offline(True)
    page.goto(report.as_uri())
    assert requests == [report.as_uri()]
    assert page.locator("script, b, img, link, iframe").count() == 0
    assert page.locator("figure:has(svg .role-mark)").count() == len(files(report, "*.svg")) > 20
    assert f"{SUITE}: task {TASK} at scale flat" in page.locator("h2").all_text_contents()
    assert VARIANT in page.locator("td").all_text_contents()
    assert VARIANT in page.locator("svg text").all_text_contents()
    assert page.locator("p.answer").first.inner_text().startswith("Within 4 KiB of cache, the best")


def test_each_figure_has_its_data_at_full_precision_and_no_formula(report, real):
    tables = {
        path.stem: list(csv.DictReader(path.read_text("utf-8").splitlines()))
        for path in files(report, "*.csv")
    }
    assert list(tables) == [path.stem for path in files(report, "*.svg")]
    (first, *_) = (own for name, own in tables.items() if re.search("tiny.*against-cache", name))
    (row,) = (row for row in first if row["variant"] == f"'{VARIANT}")
    expected = 100 * math.expm1(fmean(losses(real, VARIANT)) - fmean(losses(real, "mha")))
    assert float(row["mean"]) == pytest.approx(expected, rel=1e-9)
    cells = [cell for own in tables.values() for row in own for cell in row.values()]
    assert [cell for cell in cells if re.match(r"[=+@]|-\D", cell)] == []


def test_captions_state_the_data_budget_seeds_context_dtype_and_device(report, real):
    ((device,),) = rows(real, "SELECT DISTINCT device_name FROM results")
    for path in files(report, "*.txt"):
        caption = path.read_text("utf-8")
        assert f"in float32 on {device}" in caption
        if "untrained weights" not in caption:  # a timing has no data, budget or seed
            assert re.search(r"Data: .*\d tokens at context \d", caption), path
            assert re.search(r"; 2 seeds|Seeds? 0", caption), path


def test_it_fits_a_phone_and_a4_paper(report, page):
    overflowing = """parts => [...document.querySelectorAll(parts)]
        .filter(each => each.getBoundingClientRect().right > innerWidth + 0.5)
        .map(each => each.outerHTML.slice(0, 80))"""
    page.goto(report.as_uri())
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate(overflowing, "figure, svg, p, h2, li, .rows") == []
    page.emulate_media(media="print")
    page.set_viewport_size({"width": round((210 - 2 * 14) / 25.4 * 96), "height": 1000})
    assert page.evaluate(overflowing, "figure, svg, p, h2, li, td") == []


def test_it_has_the_training_and_validation_curves(report, real):
    (path,) = files(report, "*-text-tiny-validation-loss.csv")
    drawn = csv.DictReader(path.read_text("utf-8").splitlines())
    sql = """SELECT step, curve_points.validation_loss FROM results JOIN curve_points USING (run_id)
        WHERE selected AND scale = 'tiny' AND variant = 'mqa' AND seed = 0
        AND curve_points.validation_loss IS NOT NULL ORDER BY step"""
    mqa = [(int(r["step"]), float(r["validation_loss"])) for r in drawn if r["variant"] == "mqa"]
    assert mqa == rows(real, sql) != []
    assert files(report, "*-text-tiny-training-loss.svg")


def test_the_budget_applies_to_an_encoder_s_parameters_as_a_share_of_the_chosen_baseline(
    real, tmp_path
):
    asked = "--task", "sort", "--scale", "flat", "--baseline", "MQA", "--budget", "100%"
    assert cli("report", "--db", real, "-o", tmp_path / "r.html", *asked).status == 0
    sql = "SELECT DISTINCT parameters FROM results WHERE task = 'sort' AND variant = 'mqa'"
    ((parameters,),) = rows(real, sql)
    html = (tmp_path / "r.html").read_text("utf-8")
    assert f"Within {parameters:,} parameters, the best is the baseline, mqa" in html
    assert ("against mqa" in html, "against mha" in html, "from mha" in html) == (
        True,
        False,
        False,
    )


def test_a_budget_that_suits_only_some_tasks_names_no_best_variant_for_the_others(real, tmp_path):
    asked = "--task", "sort", "--task", TASK, "--budget", "1GiB", "--figure-format", "none"
    done = cli("report", "--db", real, "-o", tmp_path / "r.html", *asked)
    assert (done.status, "warning: --budget, for task sort" in done.err) == (0, True)
    _, recall, sort, *_ = (tmp_path / "r.html").read_text("utf-8").split("<section")
    assert ("the best is" in recall, "the best is" in sort, ">best" in sort) == (True, False, False)
    assert "No best variant is named here" in sort


def test_names_with_emoji_or_accents_or_of_any_length_are_drawn_whole_or_cut_cleanly(tmp_path):
    names = ["GQA WITH WINDOW 32 🚀", "x" + "👩‍👩‍👧" * 19, "e\u0301\u0323" * 33, "🚀" * 100]
    kinds = "mha", "mqa", "swa", "linear"
    db = make_store(str(tmp_path / "r.db"), SyntheticSuite("🚀" * 99, kinds, scales=2, rates=2))
    for table in ("planned_runs", "planned_timings"):
        for kind, name in zip(kinds, names, strict=True):
            change(db, f"UPDATE {table} SET variant = '{name}' WHERE variant = '{kind}'")
        change(db, f"UPDATE {table} SET scale = '{'🚀' * 40}' WHERE scale = 's1'")
    change(
        db,
        f"UPDATE plans SET baseline = '{names[1]}';DELETE FROM planned_timings WHERE scale != 's0'",
    )
    assert cli("report", "--db", db, "-o", tmp_path / "r.html").status == 0
    paths = sorted(tmp_path.glob("r-figures/*.svg"))
    texts = {text for path in paths for text in ElementTree.parse(path).getroot().itertext()}
    pieces = {re.sub("👩‍👩‍👧|e\u0301\u0323|🚀", "", text) for text in texts}
    assert [text for text in pieces if re.search("[👩👧\u200d\u0301\u0323\ufffd]", text)] == []
    assert any("…" in text and text.endswith("🚀") for text in texts)
    page = Drawn("compare", db)
    for form, start in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
        assert page.download("Variants by tasks", form)[1].startswith(start)


def test_a_figure_comes_as_svg_pdf_and_png(real, tmp_path):
    forms = [part for form in ("svg", "pdf", "png") for part in ("--figure-format", form)]
    asked = "--task", "sort", "--scale", "flat", "--figures", tmp_path
    assert cli("report", "--db", real, "-o", tmp_path / "r.html", *asked, *forms).status == 0
    (svg,) = tmp_path.glob("*accuracy-against-parameters.svg")
    root = ElementTree.parse(svg).getroot()
    assert {"mha", "mqa", "Parameters (count)"} <= set(root.itertext())
    assert svg.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    with Image.open(svg.with_suffix(".png")) as picture:
        assert picture.width == 2 * int(root.get("width"))
        assert (230, 159, 0) in {rgb for _, rgb in picture.convert("RGB").getcolors(2**24)}  # mqa


def test_a_report_of_runs_that_all_diverged_says_so(copy, tmp_path):
    path = tmp_path / "r.html"
    assert cli("report", "--db", unfinish(copy, "diverged"), "-o", path).status == 0
    assert "4 of 4 diverged: all." in path.read_text("utf-8")
    assert "the best is" not in path.read_text("utf-8")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--task", "txt"], 'did you mean "text"'),
        (["--budget", "80"], "such as 2 GiB or 50%"),
        (
            ["--budget", "banana", "--task", "sort"],
            "cannot read 'banana' as a budget for parameters",
        ),
        (["--budget", "2GiB", "--task", "sort"], "such as 300M or 90%"),
        (["--context", "64", "--task", "sort"], "--context 64: it sets the size of"),
        (["--context", "32,768", "--task", "sort"], "--context 32768: it sets the size of"),
        (["--context", "lots"], "cannot read"),
        (["--context", "1e13"], "give at most 1,000,000,000,000"),
        (["--dtype", "int8", "--task", "sort"], "--dtype int8: it sets the size of"),
        (["--baseline", "mqq"], 'did you mean "mqa"'),
        (["--baseline", "linear", "--task", "sort"], "not among the trained variants"),
        (["-o", "~nobody-here/r.html"], "no home folder"),
        (["--dtype", "fp4"], '--dtype: there is no "fp4"'),
        (["-o", "results.db"], "ends in .html"),
        (["--db", "none.db"], "no results yet"),
    ],
)
def test_bad_input_writes_nothing(real, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    done = cli("report", "--db", real, *flags)
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert words in done.err


def test_results_as_latex_compile_without_a_package(real, tmp_path, program):
    odd = "SELECT '[1]' AS \"*\", '\\input{x} ~^ Zoë ≠ 注意 👩 --' AS b UNION ALL SELECT '*', 1"
    commands = ["results"], ["results", "--decode"], ["query", odd]
    body = "\n".join(cli(*each, "--db", real, "--format", "latex").out for each in commands)
    assert compiled(program("pdflatex"), tmp_path, f"\\onecolumn\n{body}") == []
    assert body.count(r"\begin{table}") == 4 + 4
