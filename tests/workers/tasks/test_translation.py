import gzip
import json

import pytest
import sacrebleu
import torch

from tests.support import loud_model, prose
from tests.workers.data.corpora import COMPRESSORS, LFS_POINTER, json_lines
from workers.data.parallel import translation_source
from workers.data.source import Request
from workers.data.tokens import restore
from workers.errors import InputError
from workers.spec.io_layers import TranslationIO
from workers.spec.settings import TranslationSettings
from workers.tasks import translation
from workers.tasks.base import UNSCORED
from workers.tasks.registry import make_task

LINES = prose(1800).splitlines()
SOURCE = [" ".join([*line.split()[: 1 + n % 9], str(n)]) for n, line in enumerate(LINES)]
TARGET = [f"{line.upper()} ü" for line in SOURCE]


def load(folder, source=None, target=None, context=64, name="a.de", **keys):
    (folder / "a.en").write_bytes(source or "\n".join(SOURCE).encode())
    (folder / name).write_bytes(target or "\n".join(TARGET).encode())
    settings = TranslationSettings(corpus=("a.en", name), bpe_size=300, **keys)
    return translation_source(settings, Request(folder, shortest_context=context))


@pytest.fixture
def task(tmp_path):
    source = load(tmp_path)
    return make_task(source.data, source.arrays, 64, 0)


def test_the_way_files_are_saved_changes_nothing_and_the_tokenizer_repeats(tmp_path):
    saved = gzip.compress(("\r\n".join(TARGET) + "\r\n\r\n").encode("utf-8-sig"))
    assert load(tmp_path, target=saved, name="a.de.gz").data == load(tmp_path).data


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_compression_gives_the_same_pairs(tmp_path, suffix):
    saved = COMPRESSORS[suffix]("\n".join(TARGET).encode())
    assert load(tmp_path, target=saved, name=f"a.de.{suffix.upper()}").data == load(tmp_path).data


def test_a_table_gives_its_text_column_and_an_empty_cell_keeps_the_pairs_aligned(tmp_path):
    lines = ["", *TARGET[1:]]
    broken = [line.replace(" ", "\n", 1) for line in lines]
    tables = {
        "de.jsonl": json_lines(broken),
        "de.csv": "\n".join(["text", *(line and f'"{line}"' for line in broken)]),
    }
    expected = load(tmp_path, target="\n".join(lines).encode()).data
    for name, table in tables.items():
        assert load(tmp_path, target=table.encode(), name=name).data == expected


def test_a_link_is_read_by_its_own_suffix(tmp_path):
    (tmp_path / "a.de.gz").symlink_to("blob")  # as in the hub's cache
    saved = gzip.compress("\n".join(TARGET).encode())
    assert load(tmp_path, target=saved, name="a.de.gz").data == load(tmp_path).data


def test_a_tokenizer_that_cannot_spell_the_references_gets_a_warning(tmp_path):
    assert load(tmp_path).notes == ()
    tokenizer = json.loads(load(tmp_path).arrays["tokenizer"].tobytes())
    (tmp_path / "t.json").write_text(json.dumps(tokenizer | {"normalizer": {"type": "Lowercase"}}))
    (note,) = load(tmp_path, tokenizer="t.json", context=256).notes
    assert "loses detail" in note


def test_pairs_stay_aligned(task):
    tokenizer = restore(task.arrays["tokenizer"].tobytes().decode())
    for pair in zip(*task.batch(3, 50), strict=True):
        source, target = (
            tokenizer.decode(row[row != UNSCORED][:-1].tolist()).strip() for row in pair
        )
        assert (source in SOURCE, target) == (True, f"{source.upper()} ü")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": b"one\ntwo\n"}, r"a.en has 200 lines and .*a.de has 2, so line 3 of a.en"),
        ({"target": b"one\nzw\xf6lf\n"}, r"a.de, line 2: not utf-8.*`encoding`"),
        ({"context": 12}, r"a.de, line \d+: \d+ tokens do not fit.*`too_long: skip`"),
        ({"test": ("a.en", "a.de")}, r"test: .*a.en is also in the corpus"),
        ({"target": LFS_POINTER.encode()}, "a.de is a Git LFS pointer"),
        ({"name": "a.en"}, "a.en is both source and target"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_refused_by_line(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, **keys)


def test_pairs_in_two_splits_are_refused_under_any_name(tmp_path):
    for name, lines in {
        "b.en": SOURCE[:9],
        "b.de": TARGET[:9],
        "c.en": LINES,
        "copy.de": TARGET,
    }.items():
        (tmp_path / name).write_bytes("\n".join(lines).encode())
    with pytest.raises(InputError, match=r"test: .*copy.de is also in the corpus"):
        load(tmp_path, test=("c.en", "copy.de"))
    with pytest.raises(InputError, match=r"test: .*b.en is also in `validation`"):
        load(tmp_path, validation=("b.en", "b.de"), test=("b.en", "b.de"))


def test_long_training_pairs_are_skipped_only_on_request_and_counted(tmp_path):
    source = load(
        tmp_path, "\n".join(["é" * 99, *SOURCE[1:]]).encode(), tokenizer="bytes", too_long="skip"
    )
    assert source.notes == ("1 training pairs are longer than 64 tokens, and skipped",)
    assert len(source.arrays["train_source_lengths"]) == 200 - 20 - 1


def test_padding_is_never_scored(task):
    model = loud_model(ends=TranslationIO(), vocab=300, style="original")
    alone, padded = (task.evaluate(model, "validation", size) for size in (1, 10))
    assert alone.tokens == padded.tokens == task.arrays["validation_target_lengths"].sum()
    assert alone.loss == pytest.approx(padded.loss, rel=1e-5)


@pytest.mark.parametrize("style", ["original", "llama"])
def test_cached_greedy_decoding_is_the_argmax_of_whole_passes(task, style):
    model, (sources, _) = (
        loud_model("q-gqa-2", ends=TranslationIO(), vocab=300, style=style),
        task.batch(0, 3),
    )
    model.embedding.weight[:] *= torch.rand(300, 1)
    for source, found in zip(sources, translation.translate(model, sources, 0, 6), strict=True):
        source, tokens = source[source != UNSCORED][None], [0]
        while len(tokens) <= 6 and 0 not in tokens[1:]:
            hidden = model.follow(
                torch.tensor([tokens]), model.encode(source, source >= 0), source >= 0
            )
            tokens.append(int(model.logits(hidden)[0, -1].argmax()))
        assert found == [token for token in tokens if token]


def test_bleu_is_sacrebleu_s_on_the_text_of_the_test_split(task, monkeypatch):
    tokenizer = restore(task.arrays["tokenizer"].tobytes().decode())

    def translate(model, sources, *_):  # right, but for the last word
        texts = [tokenizer.decode(row[row != UNSCORED][:-1].tolist()).upper() for row in sources]
        return [ids.tolist() for ids in tokenizer.encode(texts)]

    monkeypatch.setattr(translation, "translate", translate)
    found = task.evaluate(loud_model(ends=TranslationIO(), vocab=300), "test", 3).metrics["bleu"]
    expected = sacrebleu.corpus_bleu([line.upper() for line in SOURCE[-10:]], [TARGET[-10:]]).score
    assert 50 < found == pytest.approx(expected) != 100
