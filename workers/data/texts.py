"""A corpus as a stream of text: running text from plain files, or documents from records."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from workers.data import hub
from workers.data.files import BLOCK, content_key, find_files, plain_suffix, read_blocks
from workers.data.rows import Rows, file_rows, pick
from workers.errors import InputError
from workers.spec.base import digest
from workers.spec.settings import LanguageSettings

RECORDS = {".jsonl", ".ndjson", ".parquet"}
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_LAST_LINE = re.compile(r".*\S\n(?=\S)", re.DOTALL)


@dataclass(frozen=True)
class Text:
    read: Callable[[], Iterator[str]]
    """Whole documents, or else blocks of one running text."""
    documents: bool
    key: str
    files: tuple[Path, ...]
    """Empty for a stream from the hub."""


def _running_text(files: Iterable[Path], encoding: str) -> Iterator[str]:
    """Each file starts on a line of its own."""
    last = "\n"
    for file in files:
        for index, block in enumerate(filter(None, read_blocks(file, encoding))):
            yield block if index or last == "\n" else f"\n{block}"
            last = block[-1]


def _documents(rows: Callable[[], Rows], field: str) -> Iterator[str]:
    for place, row in rows():
        text = pick(place, row, "field", field)
        if not isinstance(text, str):
            raise InputError(
                f'{place}: "{field}" is {text!r:.40}, not text; mend it or set `field`'
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f'{place}: "{field}" has half a surrogate pair; mend it') from None
        yield text


def open_text(source: str, split: str, settings: LanguageSettings, folder: Path) -> Text:
    field, encoding = settings.field or "text", settings.encoding
    if source.startswith(hub.PREFIX):
        dataset = hub.DataSet.parse(source, split)
        return Text(partial(_documents, dataset.rows, field), True, digest(asdict(dataset)), ())
    files = tuple(find_files(source, folder))
    suffixes = {plain_suffix(file) for file in files}
    if suffixes <= RECORDS | {".json"}:

        def rows() -> Rows:
            return (row for file in files for row in file_rows(file, encoding))

        return Text(partial(_documents, rows, field), True, content_key(files), files)
    if suffixes & RECORDS:
        suffix = min(suffixes & RECORDS)
        raise InputError(f"{source} mixes records with other files; use a glob such as *{suffix}")
    if settings.field and split == "train":
        raise InputError(f"{source} is plain text; drop `field`, or name it .jsonl or .parquet")
    return Text(partial(_running_text, files, encoding), False, content_key(files), files)


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """Cut between words, where a tokenizer would, at places that depend on the text alone."""
    rest = ""
    for block in blocks:
        text, start = rest + block, 0
        while len(text) - start > BLOCK:
            end = start + BLOCK
            found = _LAST_GAP.match(text, start, end) or _LAST_LINE.match(text, start, end)
            end = found.end() if found else end
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest
