"""A model on the `transformers` backend is on the pages, with bytes where a speed would stand."""

from tests.dashboard.drawing import Drawn
from tests.released_models import make_model, released_keys, write_quiz
from tests.suites import cli, run_here


def test_the_pages_show_it_and_its_run_can_be_repeated(tmp_path):
    make_model(tmp_path / "model")
    write_quiz(tmp_path)
    scales = "{small: {model: model, context: 32, backend: transformers}}"
    tasks = "{text: {test: test.txt, tests: {quiz: {lm_eval: tasks/quiz.yaml}}}}"
    done = run_here(tmp_path, **released_keys(tmp_path, scales=scales, tasks=tasks))
    assert done.status == 0, done.err
    db = tmp_path / "r.db"
    assert "run by transformers" in "".join(Drawn("tradeoffs", db).texts("caption"))
    assert "this is no timing" in "".join(Drawn("speed", db).texts("notice"))
    assert Drawn("sizing", db, model="small: small").rows[0]["growth a token"] == "256 B"
    assert cli("report", "--db", db, "--output", tmp_path / "out.html").status == 0
    assert "this is no timing" in next(tmp_path.rglob("*.html")).read_text()
    command = Drawn("runs", db, task="text", variant="short").app.code[0].value
    (tmp_path / "again.yaml").write_text(command.split("END")[1].removeprefix("'"))
    again = cli("run", tmp_path / "again.yaml", "--in-process", "--db", tmp_path / "again.db")
    assert "gave exactly the stored result" in again.err
