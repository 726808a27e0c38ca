"""Keeps training text out of the validation and test splits.

Texts are compared by their lines, so line endings, byte-order marks and blank lines hide no copy.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, groupby, islice, starmap
from pathlib import Path
from statistics import fmean

from workers.data.files import and_others, documentation, read_blocks
from workers.data.texts import Text, joined, running_text
from workers.errors import InputError

PASSAGE = 500  # Fewer characters than this, such as a licence's header, recur in unrelated files.
HEADING = 50

Held = Callable[[int], int]
"""Gives the bytes that are held out of so many in all."""


def lines(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.replace("\ufeff", "").splitlines())))


def leak_error(name: object, earlier: str, later: str) -> InputError:
    """Return the error for text that is in two splits."""
    problem = (
        f"the corpus, so it would be trained on; take it out of the corpus, or drop `{later}`"
        if earlier == "train"
        else "`validation`, so learning rates would be chosen on it; drop `validation`"
    )
    return InputError(f"{later}: {name} is also in {problem} to hold out some of the corpus")


def _hash(blocks: Iterable[str]) -> bytes | None:
    """Return a hash of a text's lines, or None if it is blank."""
    hashed, blank = hashlib.sha256(), True
    for own in filter(None, map(lines, blocks)):
        hashed.update("\n".join((*own, "")).encode())
        blank = False
    return None if blank else hashed.digest()


def require_distinct_files(
    files: Mapping[str, Sequence[Path]], read: Callable[[str, Path], Iterable[str]]
) -> None:
    """Refuse a file that is in two splits, under any name. Pass the splits in their order."""
    if sum(map(bool, files.values())) < 2:
        return
    hashes = {split: {_hash(read(split, file)): file for file in files[split]} for split in files}
    for earlier, later in combinations(files, 2):
        for hashed, file in hashes[later].items():
            if hashed and hashed in hashes[earlier]:
                raise leak_error(file, earlier, later)


def whole_documents(documents: Sequence[str]) -> set[tuple[str, ...]]:
    """Return the documents' lines, but not the headings that some tables have as rows."""
    sizes = {own: sum(map(len, own)) for own in map(lines, documents) if own}
    least = min(HEADING, fmean(sizes.values() or [0]) / 2)
    return {own for own, size in sizes.items() if size >= least}


def _without_passages(
    blocks: Iterable[str], is_shared: Callable[[str], bool], least: int = PASSAGE
) -> Iterator[str]:
    """Yield running text without the runs of shared lines that have `least` characters."""
    own = (line for block in blocks for line in block.splitlines(keepends=True))
    for shared, run in groupby(own, lambda line: line.isspace() or is_shared(line.strip())):
        while part := list(islice(run, None if shared else 1024)):
            if not shared or sum(len(line.strip()) for line in part) < least:
                yield "".join(part)


def unseen(text: Text, other: Iterable[str], earlier: str, later: str) -> Text:
    """Return a split that the suite names, without the documents and passages of `other`.

    A split that is mostly such text is a copy, and is refused.
    """
    blocks = list(text.read())
    own = [line for block in blocks for line in lines(block)]
    # A text that was cut out of another starts and ends within a line.
    wanted, ends = set(own), {line for line in own[:1] + own[-1:] if len(line) >= HEADING}
    shared: set[str] = set()
    for block in other:
        shared.update(wanted.intersection(lines(block)), (end for end in ends if end in block))
    if text.has_documents():
        copies = set(filter(shared.issuperset, whole_documents(blocks)))
        kept = [document for document in blocks if lines(document) not in copies]
    else:
        kept = list(_without_passages(blocks, shared.__contains__))
    before, after = sum(map(len, blocks)), sum(map(len, kept))
    if after < before / 2 or (shared and shared == wanted):
        raise leak_error(text.files[0] if len(text.files) == 1 else text.name, earlier, later)
    where = "the corpus" if earlier == "train" else "`validation`"
    note = f"{before - after:,} characters of {text.name} are also in {where}, and are left out"
    return replace(text, read=lambda: iter(kept), notes=(note,) if after < before else ())


def _ending(files: Sequence[Path], encoding: str, held: Held) -> dict[int, list[str]]:
    """Return the lines that reach into the held-out end, by the index of their file."""
    total = sum(len(block.encode()) for _, block in joined(read_blocks(f, encoding) for f in files))
    left, found = total - held(total), dict[int, list[str]]()
    for index, block in joined(read_blocks(file, encoding) for file in files):
        encoded = block.encode()
        if left < len(encoded):
            start = encoded.rfind(b"\n", 0, max(0, left)) + 1
            found.setdefault(index, []).extend(lines(encoded[start:].decode()))
        left -= len(encoded)
    return found


def with_unseen_end(text: Text, held: Held) -> Text:
    """Return a corpus of plain files whose held-out end is in none of its other files.

    Documentation and copies of files are left out only if one of them would be held out, so that
    other corpora keep their stored results.
    """
    files, extras = text.files, set(documentation(text.files))
    originals: dict[bytes | None, Path] = {}
    for file in (file for file in files if file not in extras):
        hashed = _hash(read_blocks(file, text.encoding))
        if originals.setdefault(hashed, file) != file and hashed:
            extras.add(file)
    ending, notes = _ending(files, text.encoding, held), tuple[str, ...]()
    if any(files[index] in extras for index in ending):
        names = and_others([file.name for file in sorted(extras)])
        notes = (f"{names} is documentation or a copy of another file, and is left out",)
        files = tuple(file for file in files if file not in extras)
        ending = _ending(files, text.encoding, held)
    last = {line: index for index, own in ending.items() for line in own}
    least = min(PASSAGE, max(HEADING, sum(map(len, last)) // 4))  # The end may be very short.

    def read(index: int, file: Path) -> Iterator[str]:
        blocks = read_blocks(file, text.encoding)
        return _without_passages(blocks, lambda line: last.get(line, 0) > index, least)

    return replace(text, read=lambda: running_text(starmap(read, enumerate(files))), notes=notes)
