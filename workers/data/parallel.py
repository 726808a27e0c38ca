"""Splits and tokenizes a translation task's parallel text: pairs of files, aligned by line."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, combinations, islice
from pathlib import Path

import numpy as np

from workers.data.arrays import Draft, Facts
from workers.data.files import content_key, format_suffix, is_costly, read_lines
from workers.data.leaks import leak_error, require_distinct_files
from workers.data.source import SPLITS, NotHereError, Request, Source
from workers.data.splits import KEYS, held_out_bytes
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

Pair = tuple[str, ...]


def _sentences(path: Path, encoding: str) -> Iterator[str]:
    """Yield each line of a text file, or the text of each row of a table as one line."""
    if format_suffix(path) not in TABLES:
        return (line.strip() for line in read_lines(path, encoding))
    texts = documents(
        read_rows(path, encoding, [DEFAULT_FIELD]), DEFAULT_FIELD, fix="rename a column"
    )
    return (" ".join(text.strip().splitlines()) for text in texts)


@dataclass(frozen=True)
class Lines:
    """A range of lines in two aligned files, without the pairs that belong to another split."""

    files: tuple[Path, ...]
    encoding: str
    start: int
    stop: int
    left_out: frozenset[Pair] = frozenset()

    def numbered(self) -> Iterator[tuple[int, Pair]]:
        pairs = zip(*(_sentences(file, self.encoding) for file in self.files), strict=False)
        own = islice(enumerate(pairs, 1), self.start, self.stop)
        return ((number, pair) for number, pair in own if pair not in self.left_out)

    def pairs(self) -> Iterator[Pair]:
        return (pair for _, pair in self.numbered())

    def side(self, index: int) -> Iterator[str]:
        return (pair[index] for pair in self.pairs())

    def without(self, pairs: Iterable[Pair]) -> "Lines":
        return replace(self, left_out=self.left_out.union(filter(any, pairs)))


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


def _splits(
    files: dict[str, tuple[Path, ...]], settings: TranslationSettings
) -> tuple[dict[str, Lines], list[str]]:
    """Return the splits, which share no pair, and warnings."""
    splits, notes = {}, []
    for split, pair in files.items():
        with located(KEYS[split]):
            splits[split] = _all_lines(pair, settings.encoding)
    require_distinct_files(files, lambda _, file: _sentences(file, settings.encoding))
    for earlier, later in combinations(files, 2):
        own, name = set(splits[later].pairs()), files[later][0]
        if shared := set(filter(any, own.intersection(splits[earlier].pairs()))):
            if len(shared) > len(own) / 2:
                raise leak_error(name, earlier, later)
            splits[later] = splits[later].without(shared)
            notes.append(
                f"{len(shared):,} pairs of `{later}` are also in `{KEYS[earlier]}`, and left out"
            )
    corpus = splits["train"]
    size = max(1, sum(len(line.encode()) for line in corpus.side(1)))
    held = max(1, round(corpus.stop * held_out_bytes(size, settings.holdout) / size))
    for split in ("test", "validation"):
        if split not in splits:
            stop = max(0, corpus.stop - held)
            splits[split] = replace(corpus, start=stop)
            corpus = splits["train"] = replace(corpus, stop=stop).without(splits[split].pairs())
    if not all(next(lines.pairs(), None) for lines in splits.values()):
        raise InputError("corpus: too few different lines to hold some out; add sentences")
    return splits, notes


def _write_split(
    draft: Draft, split: str, lines: Lines, tokenizer: Tokenizer, context: int, skip: bool
) -> int:
    """Write each sentence followed by the separator, and return how many pairs were too long."""
    numbered, skipped, dtype = lines.numbered(), 0, token_dtype(tokenizer)
    while batch := dict(islice(numbered, BATCH_LINES)):
        kept, sides = [], map(tokenizer.encode, zip(*batch.values(), strict=True))
        for number, *pair in zip(batch, *sides, strict=True):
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
    splits, notes = _splits(files, settings)
    sample = chain(*(islice(splits["train"].side(index), BPE_LINES) for index in (0, 1)))
    tokenizer = tokenizer or train_bpe(sample, settings.bpe_size)
    for split in SPLITS:
        skip = split == "train" and settings.too_long == "skip"
        if skipped := _write_split(draft, split, splits[split], tokenizer, context, skip):
            notes.append(
                f"{skipped:,} training pairs are longer than {context} tokens, and skipped"
            )
    if tokenizer.is_lossy(list(splits["test"].side(1))):
        notes.append("its tokenizer loses detail of the references, so BLEU is too low")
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
        "notes": notes,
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
    notes += tuple(facts.pop("notes"))
    return Source(data.replace(**facts), arrays, notes)
