"""Splits and tokenizes a language task's corpus, or a text that is only scored."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, combinations, groupby, islice

import numpy as np

from workers.data import hub, model_tokenizer
from workers.data.arrays import Draft, Facts
from workers.data.files import find_files, is_costly
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import SPLITS, NotHereError, Request, Source
from workers.data.splits import KEYS, held_out_bytes, leak_error, require_disjoint
from workers.data.texts import Text, open_text, pieces
from workers.data.tokenizer import Tokenizer, token_dtype
from workers.data.tokens import KNOWN_VOCABS, load_tokenizer
from workers.errors import InputError, located
from workers.spec.base import digest
from workers.spec.data import LanguageData
from workers.spec.jobs import Holdout
from workers.spec.settings import LanguageSettings, TextTest

BATCH_CHARACTERS = 2**20
LOSSY = "its tokenizer loses detail of the text, so bits per byte is too low"

Parts = Iterator[tuple[str, str]]  # Each part is a split's name and some of its text.


def _size_for_holdout(texts: Iterable[str], holdout: Holdout) -> tuple[int, int]:
    """Count texts and their bytes, until more of them would not enlarge the held-out splits."""
    count = total = 0
    for text in texts:
        count, total = count + 1, total + len(text.encode())
        if total * holdout.fraction > holdout.max_bytes:
            break
    return count, total


def _hold_out_end(blocks: Iterable[str], total: int, missing: list[str], holdout: Holdout) -> Parts:
    """Hold out the end of `total` bytes of running text: test last, and validation before it."""
    held, position, ending = held_out_bytes(total, holdout), 0, bytearray()
    for block in blocks:
        encoded = block.encode()
        position += len(encoded)
        if position < total - len(missing) * (held + 4):
            yield "train", block
        else:
            ending += encoded
    parts: deque[tuple[str, str]] = deque()
    for split in reversed(missing):
        cut = max(0, len(ending) - held)
        while cut > 0 and ending[cut] & 0xC0 == 0x80:  # Never cut inside a character.
            cut -= 1
        parts.appendleft((split, ending[cut:].decode()))
        del ending[cut:]
    yield from [("train", ending.decode()), *parts]


def _hold_out_of_stream(text: Text, missing: list[str], holdout: Holdout) -> Parts:
    """Hold out running text from the hub, whose end may be too far away to fetch.

    The held-out text is the end of the stream's first part. A short stream has no other part, so
    it is split as the same local files would be.
    """
    count, total = _size_for_holdout(text.read(), holdout)
    parts = _hold_out_end(islice(text.read(), count), total, missing, holdout)
    yield from (part for part in parts if part[0] != "train")
    blocks = text.read()
    parts = _hold_out_end(islice(blocks, count), total, missing, holdout)
    yield from (part for part in parts if part[0] == "train")
    yield from (("train", block) for block in blocks)


def _hold_out_start(text: Text, missing: list[str], holdout: Holdout) -> Parts:
    """Hold out the first documents, so that the held-out text does not depend on the budget."""
    _, total = _size_for_holdout(text.read(), holdout)
    documents, held = text.read(), held_out_bytes(total, holdout)
    for split in reversed(missing):
        taken = 0
        while taken < held and (each := next(documents, None)) is not None:
            taken += len(each.encode())
            yield split, each
    yield from (("train", document) for document in documents)


def _split(corpus: Text, missing: list[str], holdout: Holdout) -> Parts:
    """Divide the corpus between the training split and the splits that the suite does not give."""
    if not missing:
        return (("train", text) for text in corpus.read())
    if corpus.has_documents():
        return _hold_out_start(corpus, missing, holdout)
    if not corpus.files:
        return _hold_out_of_stream(corpus, missing, holdout)
    total = sum(len(block.encode()) for block in corpus.read())
    return _hold_out_end(corpus.read(), total, missing, holdout)


def _batches(texts: Iterable[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text[0]) + 64
        if size > BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _document_pieces(documents: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yield each piece of each document, and whether it ends the document."""
    for document in documents:
        parts = list(pieces([document]))
        yield from ((part, index == len(parts)) for index, part in enumerate(parts, 1))


def _write_split(
    draft: Draft,
    split: str,
    texts: Iterable[str],
    documents: bool,
    tokenizer: Tokenizer,
    limit: float,
) -> tuple[int, bool]:
    """Write a split's tokens, with a separator after each document.

    Return the bytes of its text, without separators, and whether the tokenizer loses any of it.
    """
    dtype, text_bytes, tokens, blank, lossy = token_dtype(tokenizer), 0, 0, True, False
    separator = np.array([tokenizer.separator], dtype)
    parts = _document_pieces(texts) if documents else ((piece, False) for piece in pieces(texts))
    for batch in _batches(parts):
        encoded, batch_texts = [separator[:0]], [text for text, _ in batch]
        if split != "train" or not tokens:  # Of the training text, only a sample is checked.
            lossy = lossy or tokenizer.is_lossy(batch_texts)
        for (text, ends), ids in zip(batch, tokenizer.encode(batch_texts), strict=True):
            encoded += [ids, separator] if ends else [ids]
            text_bytes += len(text.encode())
            blank = blank and text.isspace()
        joined = np.concatenate(encoded)
        draft.append(split, joined[: int(min(len(joined), limit - tokens))], dtype)
        if (tokens := tokens + len(joined)) >= limit:
            break
    return 0 if blank else text_bytes, lossy


def _write(
    texts: dict[str, Text],
    settings: LanguageSettings,
    tokenizer: Tokenizer,
    limit: int | None,
    draft: Draft,
) -> Facts:
    corpus, missing = texts["train"], [split for split in SPLITS if split not in texts]
    parts = _split(corpus, missing, settings.holdout)
    given = ((split, texts[split].read()) for split in texts if split != "train")
    cut = ((split, (text for _, text in run)) for split, run in groupby(parts, lambda p: p[0]))
    sizes, lossy = dict.fromkeys(SPLITS, 0), dict.fromkeys(SPLITS, False)
    for split, stream in chain(given, cut):
        most = limit if limit and split == "train" else math.inf
        documents = texts.get(split, corpus).has_documents()
        sizes[split], lossy[split] = _write_split(draft, split, stream, documents, tokenizer, most)
        if split == "train" and (documents or not corpus.files):
            break  # The held-out text came first, so the rest of the corpus is never read.
    for split, size in sizes.items():
        if not size and split in texts and (split != "train" or not any(sizes.values())):
            raise InputError(f"{KEYS[split]}: {getattr(settings, KEYS[split])} is empty; add text")
    if empty := [split for split, size in sizes.items() if not size]:
        raise InputError(
            f"corpus: {settings.corpus} leaves no text for the {empty[0]} split; add text or "
            "documents, or give `validation` and `test`"
        )
    plain_bytes = tokenizer.name == "bytes" and not corpus.has_documents()
    start = ord("\n") if plain_bytes else tokenizer.separator
    draft.append("start", [start], np.int64)
    draft.append("text_bytes", [sizes[split] for split in SPLITS], np.int64)
    for_prompts = ModelTokenizer.of_trained(tokenizer, start)
    draft.add_text(model_tokenizer.ARRAY, for_prompts.model_dump_json())
    return {
        "fingerprint": digest(*draft.hashes(*SPLITS)),
        "training_fingerprint": draft.training_fingerprint(),
        "lossy": any(lossy.values()),
    }


def _open_texts(settings: LanguageSettings, request: Request) -> dict[str, Text]:
    texts: dict[str, Text] = {}
    for split, key in KEYS.items():
        if (source := getattr(settings, key)) is not None:
            with located(key):
                texts[split] = open_text(source, split, settings, request.folder)
    require_disjoint({split: text.files for split, text in texts.items()})
    for earlier, later in combinations(texts, 2):
        if not texts[later].files and texts[later].key == texts[earlier].key:
            raise leak_error(getattr(settings, later), earlier, later)
    return texts


def language_source(settings: LanguageSettings, request: Request) -> Source:
    if settings.corpus is None:
        raise InputError("corpus: a model that is trained from scratch needs one; add it")
    texts = _open_texts(settings, request)
    streamed = any(not text.files for text in texts.values())
    limit = settings.max_tokens
    if not (texts["train"].files or limit):
        if request.tokens is None:
            raise InputError(
                "max_tokens: a hub stream needs it when the budget is in epochs; set it"
            )
        limit = request.tokens + 1
    vocab = KNOWN_VOCABS.get(settings.tokenizer)
    contexts = tuple(sorted(settings.long_contexts or ()))
    data = LanguageData(tokenizer="", vocab=vocab or 1, fingerprint="", long_contexts=contexts)
    try:
        with located("tokenizer"):
            tokenizer, notes = (
                (request.tokenizer.plain, ())
                if request.tokenizer
                else load_tokenizer(settings.tokenizer, request)
            )
        data = data.replace(tokenizer=tokenizer.name, vocab=(vocab := tokenizer.vocab))
        options = settings.field, settings.encoding, settings.holdout, limit, tokenizer.name
        key = digest({split: text.key for split, text in texts.items()}, *options)
        costly = streamed or is_costly([file for text in texts.values() for file in text.files])
        arrays = request.prepare(key, partial(_write, texts, settings, tokenizer, limit), costly)
    except NotHereError:
        return Source(data, unknown="content" if vocab else "sizes")
    notes += tuple(note for text in texts.values() for note in text.notes)
    if arrays.facts["lossy"]:
        notes += (LOSSY,)
    data = data.replace(
        **{key: arrays.facts[key] for key in ("fingerprint", "training_fingerprint")}
    )
    return Source(data, arrays, notes, origin=f"corpus: {settings.corpus}")


def _write_test(text: Text, name: str, tokenizer: ModelTokenizer, draft: Draft) -> Facts:
    documents = text.has_documents()
    size, lossy = _write_split(draft, "test", text.read(), documents, tokenizer.plain, math.inf)
    if not size:
        raise InputError(f"test: {name} is empty; add text")
    draft.append("start", [tokenizer.start], np.int64)
    draft.append("text_bytes", [size * (split == "test") for split in SPLITS], np.int64)
    return {"fingerprint": digest(*draft.hashes("test", "start", "text_bytes")), "lossy": lossy}


def scored_text_source(
    settings: LanguageSettings, request: Request, test: TextTest | None = None
) -> Source:
    """Prepare `settings.test` alone, for the model whose tokenizer the request holds.

    The `corpus` is not prepared, but must not hold the same text.
    """
    if test:
        own = {
            "field": test.field or settings.field,
            "encoding": test.encoding or settings.encoding,
        }
        settings = settings.replace(test=test.test, long_contexts=None, **own)
    assert settings.test
    assert request.tokenizer
    with located("test"):
        text, tokenizer = (
            open_text(settings.test, "test", settings, request.folder),
            request.tokenizer.plain,
        )
    if settings.corpus and not settings.corpus.startswith(hub.PREFIX):
        with located("corpus"):
            corpus = find_files(settings.corpus, request.folder)
        require_disjoint({"train": corpus, "test": text.files})
    data = LanguageData(
        tokenizer=tokenizer.name,
        vocab=tokenizer.vocab,
        fingerprint="",
        long_contexts=tuple(sorted(settings.long_contexts or ())),
    )
    options = settings.field, settings.encoding, tokenizer.name, request.tokenizer.start
    write = partial(_write_test, text, settings.test, request.tokenizer)
    costly = not text.files or is_costly(text.files)
    try:
        arrays = request.prepare(digest("test", text.key, *options), write, costly)
    except NotHereError:
        return Source(data, unknown="content")
    notes = (*text.notes, *[LOSSY] * arrays.facts["lossy"])
    return Source(data.replace(fingerprint=arrays.facts["fingerprint"]), arrays, notes)
