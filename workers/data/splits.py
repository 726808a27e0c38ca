"""Holds validation and test text out of a corpus."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from workers.data.leaks import lines, whole_documents
from workers.data.texts import Text
from workers.spec.jobs import Holdout

KEYS = {"train": "corpus", "validation": "validation", "test": "test"}

Parts = Iterator[tuple[str, str]]  # Each part is a split's name and some of its text.


def held_out_bytes(total: int, holdout: Holdout) -> int:
    return max(1, min(round(total * holdout.fraction), holdout.max_bytes))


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
    """Hold out the first documents, so that the held-out text does not depend on the budget.

    Their copies further on are left out.
    """
    _, total = _size_for_holdout(text.read(), holdout)
    documents, copies = text.read(), set[tuple[str, ...]]()
    rest = (document for document in documents if lines(document) not in copies)
    for split in reversed(missing):
        taken, left = [], held_out_bytes(total, holdout)
        while left > 0 and (each := next(rest, None)) is not None:
            taken.append(each)
            left -= len(each.encode())
            yield split, each
        copies |= whole_documents(taken)
    yield from (("train", document) for document in rest)


def split_corpus(corpus: Text, missing: list[str], holdout: Holdout) -> Parts:
    """Divide the corpus between the training split and the splits that the suite does not give."""
    if not missing:
        return (("train", text) for text in corpus.read())
    if corpus.has_documents():
        return _hold_out_start(corpus, missing, holdout)
    if not corpus.files:
        return _hold_out_of_stream(corpus, missing, holdout)
    total = sum(len(block.encode()) for block in corpus.read())
    return _hold_out_end(corpus.read(), total, missing, holdout)
