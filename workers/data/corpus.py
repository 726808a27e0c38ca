"""Splits and tokenizes a language task's corpus, or a text that is only scored."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, groupby

import numpy as np

from workers.data import conversations, model_tokenizer
from workers.data.arrays import Draft, Facts
from workers.data.files import BUILTIN, is_costly, read_blocks
from workers.data.leaks import leak_error, require_distinct_files, unseen, with_unseen_end
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import SPLITS, NotHereError, Request, Source
from workers.data.splits import KEYS, held_out_bytes, split_corpus
from workers.data.texts import Text, open_text, pieces
from workers.data.tokenizer import Tokenizer, TrainedTokenizer, token_dtype
from workers.data.tokens import KNOWN_VOCABS, load_tokenizer
from workers.errors import InputError, located
from workers.spec.base import digest
from workers.spec.data import LanguageData
from workers.spec.settings import LanguageSettings, Scored, TextTest

BATCH_CHARACTERS = 2**20
COMPARED_CHARACTERS = 2**26
LOSSY = "its tokenizer loses detail of the text, so bits per byte is too low"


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


def _write_text(
    draft: Draft, split: str, parts: Iterable[tuple[str, bool]], tokenizer: Tokenizer, limit: float
) -> tuple[int, bool]:
    """Write a split's tokens, with a separator after each document.

    Return the bytes of its text, without special tokens, and whether the tokenizer loses any of it.
    """
    special = (
        tokenizer.special if isinstance(tokenizer, TrainedTokenizer) and tokenizer.rows else {}
    )
    dtype, text_bytes, tokens, blank, lossy = token_dtype(tokenizer), 0, 0, True, False
    separator = np.array([tokenizer.separator], dtype)
    for batch in _batches(parts):
        encoded, batch_texts = [separator[:0]], [text for text, _ in batch]
        if split != "train" or not tokens:  # Of the training text, only a sample is checked.
            lossy = lossy or tokenizer.is_lossy(batch_texts)
        for (text, ends), ids in zip(batch, tokenizer.encode(batch_texts), strict=True):
            encoded += [ids, separator] if ends else [ids]
            spelled = (
                (special[token] for token in ids[np.isin(ids, list(special))]) if special else ()
            )
            text_bytes += len(text.encode()) - sum(
                len(each.encode()) for each in spelled if each in text
            )
            blank = blank and text.isspace()
        joined = np.concatenate(encoded)
        draft.append(split, joined[: int(min(len(joined), limit - tokens))], dtype)
        if (tokens := tokens + len(joined)) >= limit:
            break
    return 0 if blank else text_bytes, lossy


def _write_split(
    draft: Draft,
    split: str,
    texts: Iterable[str],
    documents: bool,
    tokenizer: Tokenizer,
    limit: float,
    score: Scored,
) -> tuple[int, list[str]]:
    """Write a split of either kind. Return the bytes of its text, and warnings."""
    texts = iter(texts)
    start = []
    for text in texts:
        start.append(text)
        if text:
            break
    texts = chain(start, texts)
    if start and isinstance(start[-1], conversations.Conversation):
        assistant = split == "test" and score == "assistant"
        return conversations.write(draft, split, texts, limit, assistant)
    if split == "test" and score == "assistant":
        raise InputError(
            "score: the test text has no records of messages, so no token is the assistant's; "
            "name their `field`, or write `score: all`"
        )
    parts = _document_pieces(texts) if documents else ((piece, False) for piece in pieces(texts))
    size, lossy = _write_text(draft, split, parts, tokenizer, limit)
    return size, [LOSSY] if lossy else []


def _write_start(draft: Draft, tokenizer: ModelTokenizer) -> list[str]:
    """Write the tokens that windows follow. Return what a fingerprint must cover beside the text.

    A test text that opens with its own start token, as a rendered conversation does, gets no other.
    """
    start, prefix, test = tokenizer.start, tokenizer.prefix, draft.read("test")
    if tokenizer.special_tokens and "test_ends" not in draft.layouts:
        own = prefix or [token for token in test[:1].tolist() if token in tokenizer.plain.special]
        if own and test[: len(own)].tolist() == own and len(test) > len(own):
            start, rest = own[0], np.array(test[len(own) :])
            draft.remove("test")
            draft.append("test", rest, rest.dtype)
    draft.append("start", [start], np.int64)
    if prefix:
        draft.append("prefix", prefix, np.int64)
    return draft.hashes(*(name for name in draft.layouts if name.startswith(("prefix", "test_"))))


def _compared(corpus: Text, tokens: int | None) -> Iterator[str]:
    """Yield the text that a named split is compared with. A hub stream may have no useful end."""
    left = math.inf if corpus.files else max(COMPARED_CHARACTERS, 8 * (tokens or 0))
    for block in corpus.read():
        yield block
        if (left := left - len(block)) < 0:
            return


def _without_leaks(texts: dict[str, Text], tokens: int | None) -> dict[str, Text]:
    """Take out of each named split what the corpus has. The notes say only what that changed."""
    plain = {split: text.files for split, text in texts.items() if not text.has_documents()}
    require_distinct_files(plain, lambda split, file: read_blocks(file, texts[split].encoding))
    found = {split: replace(text, notes=()) for split, text in texts.items()}
    for earlier, later in combinations(texts, 2):
        text = unseen(found[later], _compared(texts[earlier], tokens), earlier, later)
        found[later] = replace(text, notes=found[later].notes + text.notes)
    return found


def _notes(texts: dict[str, Text]) -> list[str]:
    return [note for text in texts.values() for note in text.notes]


def _write(
    texts: dict[str, Text],
    settings: LanguageSettings,
    tokenizer: Tokenizer,
    released: ModelTokenizer | None,
    limit: int | None,
    draft: Draft,
) -> Facts:
    texts, holdout = _without_leaks(texts, limit), settings.holdout
    corpus, missing = texts["train"], [split for split in SPLITS if split not in texts]
    # The built-in corpus is a fixed benchmark, whose results must stay comparable.
    if missing and corpus.files[1:] and not corpus.has_documents() and corpus.name != BUILTIN:
        corpus = texts["train"] = with_unseen_end(
            corpus, lambda total: len(missing) * held_out_bytes(total, holdout)
        )
    parts = split_corpus(corpus, missing, holdout)
    given = ((split, texts[split].read()) for split in texts if split != "train")
    cut = ((split, (text for _, text in run)) for split, run in groupby(parts, lambda p: p[0]))
    sizes, notes = dict.fromkeys(SPLITS, 0), dict[str, list[str]]()
    for split, stream in chain(given, cut):
        most = limit if limit and split == "train" else math.inf
        documents = texts.get(split, corpus).has_documents()
        sizes[split], notes[split] = _write_split(
            draft, split, stream, documents, tokenizer, most, settings.score
        )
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
    for_prompts = released or ModelTokenizer.of_trained(tokenizer, start)
    layout = _write_start(draft, for_prompts)
    if draft.read("start")[0] != start:
        layout += draft.hashes("start")
    draft.append("text_bytes", [sizes[split] for split in SPLITS], np.int64)
    draft.add_text(model_tokenizer.ARRAY, for_prompts.model_dump_json())
    training, prefix = draft.training_fingerprint(), for_prompts.prefix
    return {
        "fingerprint": digest(*draft.hashes(*SPLITS), *layout),
        "training_fingerprint": digest(training, prefix) if prefix else training,
        "notes": _notes(texts) + list(dict.fromkeys(chain(*notes.values()))),
    }


def _open_texts(settings: LanguageSettings, request: Request) -> dict[str, Text]:
    texts: dict[str, Text] = {}
    for split, key in KEYS.items():
        if (source := getattr(settings, key)) is not None:
            with located(key):
                texts[split] = open_text(source, split, settings, request.folder, request.tokenizer)
    for earlier, later in combinations(texts, 2):
        if not texts[later].files and texts[later].key == texts[earlier].key:
            raise leak_error(getattr(settings, later), earlier, later)
    return texts


def _is_costly(texts: dict[str, Text]) -> bool:
    files = [text.files for text in texts.values()]
    return not all(files) or is_costly(list(chain(*files)))


def language_source(settings: LanguageSettings, request: Request) -> Source:
    if settings.corpus is None:
        raise InputError("corpus: a model that is trained from scratch needs one; add it")
    if settings.windows and not request.tokenizer:
        raise InputError("windows: only a released model is scored on part of a text; drop it")
    texts = _open_texts(settings, request)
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
        named = request.tokenizer.as_published.plain if request.tokenizer else tokenizer
        data = data.replace(tokenizer=named.name, vocab=(vocab := named.vocab))
        options = settings.field, settings.encoding, settings.holdout, limit, tokenizer.name
        further = (
            [request.tokenizer, settings.score]
            if request.tokenizer or settings.score != "all"
            else []
        )
        key = digest({split: text.key for split, text in texts.items()}, *options, *further)
        write = partial(_write, texts, settings, tokenizer, request.tokenizer, limit)
        arrays = request.prepare(key, write, _is_costly(texts))
    except NotHereError:
        return Source(data, unknown="content" if vocab else "sizes")
    notes += (*_notes(texts), *arrays.facts["notes"])
    data = data.replace(
        **{key: arrays.facts[key] for key in ("fingerprint", "training_fingerprint")}
    )
    return Source(data, arrays, notes, origin=f"corpus: {settings.corpus}")


def _write_test(texts: dict[str, Text], score: Scored, request: Request, draft: Draft) -> Facts:
    assert request.tokenizer
    texts = _without_leaks(texts, request.tokens)
    text, tokenizer = texts["test"], request.tokenizer
    documents = text.has_documents()
    size, notes = _write_split(
        draft, "test", text.read(), documents, tokenizer.plain, math.inf, score
    )
    if not size:
        raise InputError(f"test: {text.name} is empty; add text")
    layout = _write_start(draft, tokenizer)
    draft.add_text(model_tokenizer.ARRAY, tokenizer.model_dump_json())
    draft.append("text_bytes", [size * (split == "test") for split in SPLITS], np.int64)
    fingerprint = digest(*draft.hashes("test", "start", "text_bytes"), *layout)
    return {"fingerprint": fingerprint, "notes": _notes(texts) + notes}


def scored_text_source(
    task: LanguageSettings, request: Request, test: TextTest | None = None
) -> Source:
    """Prepare a further test, or else the task's `test`, for the request's tokenizer.

    The `corpus` is not prepared, but what it has is taken out of the test.
    """
    assert request.tokenizer
    own, tokenizer = task, request.tokenizer.as_published.plain
    if test:
        field, encoding = test.field or task.field, test.encoding or task.encoding
        own = task.replace(test=test.test, field=field, encoding=encoding, long_contexts=None)
        own = own.replace(score=test.score or task.score)
    texts = _open_texts(task.replace(validation=None, test=None), request)
    texts |= _open_texts(own.replace(corpus=None, validation=None), request)
    data = LanguageData(
        tokenizer=tokenizer.name,
        vocab=tokenizer.vocab,
        fingerprint="",
        long_contexts=tuple(sorted(own.long_contexts or ())),
    )
    streamed_tokens = None if all(text.files for text in texts.values()) else request.tokens
    options = task.field, task.encoding, own.field, own.encoding, streamed_tokens
    keys = [text.key for text in texts.values()]
    key = digest("scored", keys, *options, own.score, request.tokenizer)
    try:
        arrays = request.prepare(
            key, partial(_write_test, texts, own.score, request), _is_costly(texts)
        )
    except NotHereError:
        return Source(data, unknown="content")
    notes = (*texts["test"].notes, *arrays.facts["notes"])
    return Source(data.replace(fingerprint=arrays.facts["fingerprint"]), arrays, notes)
