"""Splits and tokenizes a translation task's parallel text: pairs of files, aligned by line."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np

from workers.data.arrays import Draft, Facts
from workers.data.files import content_key, format_suffix, is_costly, read_lines
from workers.data.source import SPLITS, NotHereError, Request, Source
from workers.data.splits import KEYS, held_out_bytes, require_disjoint
from workers.data.tables import TABLES, read_rows
from workers.data.texts import DEFAULT_FIELD, documents
from workers.data.tokenizer import Tokenizer, token_dtype
from workers.data.tokens import KNOWN_VOCABS, load_tokenizer, train_bpe
from workers.errors import InputError, located
from workers.spec.base import digest
from workers.spec.data import TranslationData
from workers.spec.settings import TranslationSettings

SIDES = ("source", "target")
BATCH_LINES = 4096
BPE_LINES = 1_000_000  # The BPE is trained on at most this many lines of each language.


def _sentences(path: Path, encoding: str) -> Iterator[str]:
    """Yield each line of a text file, or the text of each row of a table as one line."""
    if format_suffix(path) not in TABLES:
        return (line.strip() for _, line in read_lines(path, encoding))
    texts = documents(read_rows(path, encoding, [DEFAULT_FIELD]), DEFAULT_FIELD, "rename a column")
    return (" ".join(text.strip().splitlines()) for text in texts)


@dataclass(frozen=True)
class Lines:
    """A range of lines in two aligned files."""

    files: tuple[Path, ...]
    encoding: str
    start: int
    stop: int

    def side(self, index: int) -> Iterator[str]:
        return islice(_sentences(self.files[index], self.encoding), self.start, self.stop)


def _all_lines(files: tuple[Path, ...], encoding: str) -> Lines:
    """Return the range of all sentence pairs, without any blank lines at the end."""
    if files[0].samefile(files[1]):
        raise InputError(f"{files[0]} is both source and target; name its translation second")
    counts = [
        max((n for n, text in enumerate(_sentences(file, encoding), 1) if text), default=0)
        for file in files
    ]
    if counts[0] != counts[1]:
        longer = files[counts[1] > counts[0]]
        raise InputError(
            f"{files[0]} has {counts[0]:,} lines and {files[1]} has {counts[1]:,}, so line "
            f"{min(counts) + 1:,} of {longer.name} has no counterpart; align them line by line"
        )
    if not counts[0]:
        raise InputError(f"{files[0]} is empty; add sentences")
    return Lines(files, encoding, 0, counts[0])


def _splits(files: dict[str, tuple[Path, ...]], settings: TranslationSettings) -> dict[str, Lines]:
    splits = {}
    for split, pair in files.items():
        with located(KEYS[split]):
            splits[split] = _all_lines(pair, settings.encoding)
    corpus = splits["train"]
    size = max(1, sum(len(line.encode()) for line in corpus.side(1)))
    held = max(1, round(corpus.stop * held_out_bytes(size, settings.holdout) / size))
    for split in ("test", "validation"):
        if split not in splits:
            stop = splits["train"].stop
            splits[split] = Lines(corpus.files, corpus.encoding, stop - held, stop)
            splits["train"] = Lines(corpus.files, corpus.encoding, 0, stop - held)
            if stop <= held:
                raise InputError("corpus: too few lines to hold some out; add sentences")
    return splits


def _batches(lines: Iterable[str]) -> Iterator[list[str]]:
    runs = groupby(enumerate(lines), lambda line: line[0] // BATCH_LINES)
    return ([text for _, text in run] for _, run in runs)


def _write_split(
    draft: Draft, split: str, lines: Lines, tokenizer: Tokenizer, context: int, skip: bool
) -> int:
    """Write each sentence followed by the separator, and return how many pairs were too long."""
    number, skipped, dtype = lines.start, 0, token_dtype(tokenizer)
    for batch in zip(_batches(lines.side(0)), _batches(lines.side(1)), strict=True):
        kept = []
        for pair in zip(*map(tokenizer.encode, batch), strict=True):
            number += 1
            side = int(len(pair[1]) > len(pair[0]))
            if len(pair[side]) < context:
                kept.append([np.append(ids, tokenizer.separator) for ids in pair])
            elif skip:
                skipped += 1
            else:
                raise InputError(
                    f"{lines.files[side]}, line {number}: {len(pair[side]) + 1} tokens do not fit "
                    f"a context of {context}; raise the scale's `context`"
                    + (", or set `too_long: skip`" if split == "train" else "")
                )
        for index, name in enumerate(SIDES):
            sentences = [pair[index] for pair in kept]
            draft.append(f"{split}_{name}", np.concatenate([[], *sentences]), dtype)
            draft.append(f"{split}_{name}_lengths", list(map(len, sentences)), np.int32)
    return skipped


def _write(
    files: dict[str, tuple[Path, ...]],
    settings: TranslationSettings,
    tokenizer: Tokenizer | None,
    context: int,
    draft: Draft,
) -> Facts:
    splits = _splits(files, settings)
    sample = chain(*(islice(splits["train"].side(index), BPE_LINES) for index in (0, 1)))
    tokenizer = tokenizer or train_bpe(sample, settings.bpe_size)
    skipped = 0
    for split in SPLITS:
        skip = split == "train" and settings.too_long == "skip"
        skipped += _write_split(draft, split, splits[split], tokenizer, context, skip)
    if not len(lengths := draft.read("train_target_lengths")):
        raise InputError(
            f"corpus: no pair fits a context of {context}; raise the scale's `context`"
        )
    texts = {"references": "\n".join(splits["test"].side(1)), "tokenizer": tokenizer.description}
    for name, text in texts.items():
        draft.add_text(name, text)
    draft.append("separator", [tokenizer.separator], np.int64)
    return {
        "fingerprint": digest(*draft.hashes(*draft.layouts)),
        "training_fingerprint": draft.training_fingerprint(),
        "vocab": tokenizer.vocab,
        "mean_target_tokens": float(lengths.mean()),
        "skipped": skipped,
        "lossy": tokenizer.is_lossy(list(splits["test"].side(1))),
    }


def translation_source(settings: TranslationSettings, request: Request) -> Source:
    trains_bpe, context = settings.tokenizer.lower() == "bpe", request.shortest_context
    vocab = settings.bpe_size if trains_bpe else KNOWN_VOCABS.get(settings.tokenizer)
    data = TranslationData(
        fingerprint="",
        vocab=vocab or 1,
        label_smoothing=settings.label_smoothing,
        mean_target_tokens=1,
    )
    placeholder = Source(data, unknown="content" if vocab else "sizes")
    files = {
        split: tuple(map(request.path, pair))
        for split, key in KEYS.items()
        if (pair := getattr(settings, key))
    }
    if missing := [(split, path) for split in files for path in files[split] if not path.is_file()]:
        split, path = missing[0]
        problem = f"{KEYS[split]}: no file at {path}; give a path relative to the suite file"
        if request.offline:  # A suite can be planned before its data is downloaded.
            return replace(placeholder, notes=(problem,))
        raise InputError(problem)
    keys = {split: content_key(pair) for split, pair in files.items()}
    require_disjoint(files)
    try:
        with located("tokenizer"):
            tokenizer, notes = (
                (None, ()) if trains_bpe else load_tokenizer(settings.tokenizer, request)
            )
        options = settings.encoding, settings.holdout, settings.too_long, context
        key = digest(keys, tokenizer.name if tokenizer else settings.bpe_size, *options)
        costly = is_costly([file for pair in files.values() for file in pair])
        arrays = request.prepare(key, partial(_write, files, settings, tokenizer, context), costly)
    except NotHereError:
        return placeholder
    facts = dict(arrays.facts)
    if skipped := facts.pop("skipped"):
        notes += (f"{skipped:,} training pairs are longer than {context} tokens, and skipped",)
    if facts.pop("lossy"):
        notes += ("its tokenizer loses detail of the references, so BLEU is too low",)
    return Source(data.replace(**facts), arrays, notes)
