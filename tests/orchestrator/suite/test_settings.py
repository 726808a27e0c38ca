import re
import shutil
from pathlib import Path

import pytest

from orchestrator.driver.launch import local_plan
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.resolution.validation import check_variants
from orchestrator.suite.loading import load_suite
from orchestrator.suite.settings import DecodeSettings, Scale, SeedSearch, Suite
from tests.released_models import make_stand_ins
from tests.servers import free_port
from tests.suites import DECODE, cli, run_here, write_suite
from workers.errors import InputError
from workers.spec.resources import Resources
from workers.spec.settings import LanguageSettings, TrainSettings

ROOT = Path(__file__).parents[3]
SCALE = "{{tiny: {{layers: 2, width: 32, context: {}, heads: {}}}}}"
BOMB = (
    "[&a [x,x,x,x,x,x,x,x,x]"
    + "".join(
        f", &{b} [{', '.join(['*' + a] * 9)}]" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
    )
    + "]"
)


def plan(path, *overrides):
    file = load_suite(path, overrides)
    return local_plan(file, resolve_entries(file, offline=True))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"seed": "1"}, ["seed: unknown key", 'did you mean "seeds"']),
        ({"train": "{stepz: 4}"}, ["train.stepz", 'did you mean "steps"']),
        ({"train": "{steps: 4, steps: 5}"}, ["line 6", "steps", "repeated"]),
        ({"train": "{steps: yes}"}, ["train.steps", "'yes'"]),
        ({"train": "{steps: 0}"}, ["train.steps", "greater than or equal to 1"]),
        ({"train": "{lr: .nan}"}, ["train.lr"]),
        ({"train": "{lr: 0,001}"}, ["train.001", "unknown key"]),
        ({"train": "{lr: [1e-4, 0.0001]}"}, ["train.lr", "listed 2 times"]),
        ({"train": "\n\tsteps: 4"}, ["line 7", "spaces, not tabs"]),
        ({"train": "{steps: 1.000}"}, ["train.steps", "digits only"]),
        ({"decode": "{contexts: [4,096]}"}, ["decode.contexts[1]", "digits only"]),
        ({"train": "\n  steps:\xa04\n  batch: 4"}, ["no-break spaces"]),
        ({"seeds": "[]"}, ["seeds", "empty"]),
        ({"variants": "[mha, gqa-3]"}, ["variants[1]", '"tiny"', "gqa-3", "use 1, 2, 4"]),
        ({"variants": "[mha, MHA]"}, ["variants[1]", "listed twice"]),
        ({"variants": "[{kv_heads: 2}]"}, ["variants[0]", "name"]),
        ({"variants": "[[mha]]"}, ["variants[0]", "write a name"]),
        ({"variants": '[{name: "a\\eb", kv_heads: 2}]'}, ["printable"]),
        ({"baseline": "mqa"}, ["baseline", "not among the variants"]),
        ({"scales": SCALE.format(32, 5)}, ["scales.tiny", "5 heads do not divide", "head_dim"]),
        ({"scales": SCALE.format(99999, 4)}, ["tasks.text", "corpus.txt", "shorten the context"]),
        ({"scales": "[paper-30m]"}, ["scales", '"paper-300m"']),
        ({"scales": "{tiny: {layers: 2}}"}, ["scales.tiny.width", "required"]),
        ({"tasks": "{text: {corpus: gone.txt}}"}, ["tasks.text: corpus", "gone.txt"]),
        ({"tasks": "{text: {corpus: corpus.txt, encoding: rot13}}"}, ["tasks.text.encoding"]),
        ({"plugins": "[gone.py]"}, ["plugins", "gone.py"]),
        ({"plugins": "[~nobody-here/x.py]"}, ["plugins", "no home folder"]),
        ({"plugins": "[corpus.txt]"}, ["plugins", "corpus.txt", "line 1", "SyntaxError"]),
        ({"resources": "{cpus: 9999}"}, ["resources: no room for 9999 CPUs", "the largest is"]),
        ({"variants": BOMB}, ["aliases", "100,000"]),
        ({"variants": "&loop [*loop]"}, ["aliases"]),
        ({"variants": "[" * 5000 + "]" * 5000}, ["levels"]),
        ({"name": "x" * 300_000}, ["limit of 262,144 bytes"]),
        (
            {"seeds": str(list(range(400))), "train": f"{{lr: {list(range(1, 200))}}}"},
            ["jobs", "100,000"],
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_one_message_with_the_file_and_the_key_and_stores_nothing(
    tmp_path, keys, words
):
    done = run_here(tmp_path, **keys)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    for word in ("suite.yaml", *words):
        assert word in done.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["corpus.txt", "suite.yaml"]


@pytest.mark.parametrize("command", ["run", "plan", "submit"])
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"seeds": "{within: 0, max: 12}"}, ["seeds.within", "greater than 0"]),
        ({"seeds": "{within: -1}"}, ["seeds.within", "greater than 0"]),
        ({"seeds": "{within: nan}"}, ["seeds.within"]),
        ({"seeds": "{within: none}"}, ["seeds.within", "found 'none'"]),
        ({"seeds": "{max: 12}"}, ["seeds.within", "required"]),
        ({"seeds": "{}"}, ["seeds.within", "required"]),
        ({"seeds": "{within: 1, max: 3}"}, ["seeds.max", "at least 4", "found 3"]),
        ({"seeds": "{within: 1, max: 6.5}"}, ["seeds.max", "6.5"]),
        ({"seeds": "{within: 1, most: 9}"}, ["seeds.most", "unknown key"]),
        ({"seeds": "[0, {within: 1}]"}, ["seeds[1]"]),
        ({"seeds": "{within: 1, max: 50001}"}, ["jobs", "100,000"]),
        ({"seeds": "{within: 1, max: 49994}", "train": "{lr: auto}"}, ["jobs", "100,000"]),
        ({"seeds": "{within: 1}", "tasks": "none"}, ["seeds", "no task"]),
        ({"train": "{lr: [auto, 1e-3]}"}, ["train.lr", "not in a list"]),
        ({"train": "{lr: automatic}"}, ["train.lr", "automatic", "`auto`"]),
        ({"train": "{lr: auto}", "tasks": "none"}, ["train.lr", "validation data"]),
        (
            {"scales": "{a: paper-300m, b: {preset: paper-300m, tasks: none, train: {lr: auto}}}"},
            ["scales.b.train.lr", "validation data"],
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_search_that_cannot_work_is_refused_before_anything_runs(tmp_path, command, keys, words):
    flags = {"run": ["--in-process"], "submit": ["--address", f"http://127.0.0.1:{free_port()}"]}
    path = write_suite(tmp_path, **keys)
    done = cli(command, path, "--db", tmp_path / "r.db", *flags.get(command, ()))
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert [word for word in ("suite.yaml", *words) if word not in done.err] == []
    assert not (tmp_path / "r.db").exists()


def test_auto_is_refused_with_an_empty_validation_file(tmp_path):
    (tmp_path / "empty.txt").touch()
    tasks = "{text: {corpus: corpus.txt, validation: empty.txt}}"
    done = run_here(tmp_path, train="{lr: auto}", tasks=tasks)
    assert (done.status, (tmp_path / "r.db").exists()) == (2, False)
    assert "validation: empty.txt is empty" in done.err


@pytest.mark.parametrize("value", ["null", "[null]"])
def test_no_message_calls_a_missing_value_null_or_none(tmp_path, value):
    sections = {
        "": Suite,
        "scales.tiny.": Scale,
        "train.": TrainSettings,
        "tasks.text.": LanguageSettings,
        "decode.": DecodeSettings,
        "resources.": Resources,
        "seeds.": SeedSearch,
    }
    path, messages = write_suite(tmp_path, decode=DECODE, seeds="{within: 1}"), {}
    for key in (place + key for place, spec in sections.items() for key in spec.model_fields):
        try:
            check_variants(load_suite(path, [f"{key}={value}"]))
        except InputError as error:
            messages[key] = str(error).removeprefix(str(path))
    assert len(messages) > 20
    assert {
        key: text for key, text in messages.items() if re.search("found (null|None)", text)
    } == {}


@pytest.mark.parametrize(
    "arguments", [["plan", "~nobody-here/x"], ["init", "~nobody-here/x"]], ids=lambda each: each[0]
)
def test_an_unknown_home_folder_is_refused(arguments):
    done = cli(*arguments)
    assert (done.status, "no home folder ~nobody-here" in done.err) == (2, True)


@pytest.mark.parametrize("content", [None, b"", b"- a list", b"name: caf\xe9"])
def test_a_file_that_is_no_suite_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "s.yaml").write_bytes(content)
    done = cli("plan", tmp_path / "s.yaml")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "s.yaml" in done.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_suite_as_people_type_and_save_it_gives_the_same_jobs(tmp_path, encoding):
    clean = plan(
        write_suite(tmp_path, seeds="[0]", train="{steps: 1000, lr: 0.0001}", decode=DECODE)
    )
    path = write_suite(
        tmp_path,
        name="no",
        variants="[Q-MQA, MHA]",
        baseline="Mha",
        resources="{device: CPU}",
        seeds="0",
        train="{<<: {steps: 1e3, lr: 5}, lr: 1e-4}",
        decode="{contexts: 64, batches: [2, 1], turns: 1}",
    )
    path.write_text(path.read_text(), encoding, newline="\r\n")
    typed = plan(path)
    assert typed.job_ids == clean.job_ids
    assert typed.suite.name == "no"
    assert [each.variant for each in typed.entries] == ["q-mqa", "mha"]
    assert typed.resolution.baseline == "mha"


def test_a_task_overrides_its_scale_which_overrides_the_suite_and_set_reaches_them_all(tmp_path):
    path = write_suite(
        tmp_path,
        scales="{v1.2: {layers: 2, width: 32, heads: 4, context: 32, train: {steps: 7, batch: 9}}}",
        tasks="{text: {corpus: corpus.txt, train: {steps: 60}}}",
    )
    job = plan(path, "train.lr=[2e-3]", "scales.v1.2.layers=3").runs[0].job
    recipe = job.recipe
    assert (recipe.steps, recipe.warmup, recipe.batch, job.lr, job.model.shape.layers) == (
        60,
        3,
        9,
        2e-3,
        3,
    )
    assert cli("plan", path, "--set", "seeds.first=1").status == 2
    assert cli("plan", path, "--set", "steps").status == 2


SHIPPED = {*ROOT.glob("[!.]*/*.yaml"), *ROOT.glob("*.yaml")} - {ROOT / "deploy" / "kuberay.yaml"}


@pytest.mark.parametrize("path", sorted(SHIPPED), ids=lambda path: path.name)
def test_every_shipped_suite_plans_offline_and_skips_nothing(path, tmp_path):
    if "model: HuggingFaceTB/" in (suite := path.read_text("utf-8")):
        make_stand_ins(tmp_path, suite)
        for plugin in path.parent.glob("*.py"):
            shutil.copy(plugin, tmp_path)
        path = shutil.copy(path, tmp_path)
    rows = cli("plan", path, "--db", tmp_path / "r.db", "--format", "json").rows()
    assert rows
    assert [row for row in rows if row["skipped"]] == []
