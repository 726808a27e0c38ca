"""Opens a corpus as running text, from plain files, or as documents, from the rows of tables."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path

from workers.data import conversations, hub
from workers.data.files import (
    BLOCK,
    and_others,
    content_key,
    documentation,
    find_files,
    format_suffix,
    is_documentation,
    read_blocks,
    uncompressed_path,
)
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.paths import expand_home
from workers.data.tables import (
    COLUMNAR,
    TABLES,
    Rows,
    field_value,
    find_delimiter,
    matching,
    read_rows,
)
from workers.errors import InputError, located
from workers.spec.base import digest
from workers.spec.settings import LanguageSettings

DEFAULT_FIELD = "text"
LIST_MESSAGES = 'write each conversation as one record, {"messages": [...]}, or set `field`'
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_LAST_LINE = re.compile(r".*\S\n(?=\S)", re.DOTALL)


@dataclass(frozen=True)
class Text:
    """The text of one split, which can be read more than once."""

    name: str
    """As the suite names it."""
    read: Callable[[], Iterator[str]]
    """Yields whole documents, or one running text in blocks of whole lines."""
    has_documents: Callable[[], bool]
    """This is a function because it may have to ask the hub."""
    key: str
    encoding: str
    files: tuple[Path, ...] = ()
    """Empty for a stream from the hub."""
    notes: tuple[str, ...] = ()


def joined(files: Iterable[Iterable[str]]) -> Iterator[tuple[int, str]]:
    """Yield the blocks of several files, with the file's index. Each file starts on a new line."""
    last = "\n"
    for index, blocks in enumerate(files):
        for number, block in enumerate(filter(None, blocks)):
            yield index, block if number or last == "\n" else f"\n{block}"
            last = block[-1]


def running_text(files: Iterable[Iterable[str]]) -> Iterator[str]:
    return (block for _, block in joined(files))


def _fields(field: str | None) -> list[str]:
    return [field] if field else [DEFAULT_FIELD, *conversations.FIELDS]


def documents(
    rows: Rows, field: str | None, tokenizer: ModelTokenizer | None = None, fix: str = "set `field`"
) -> Iterator[str]:
    """Yield the text of each row, or its `Conversation`. An empty cell is an empty document."""
    fields, kinds = _fields(field), set[type]()
    for place, row in rows:
        field = next(iter(matching(list(row), fields)), fields[0])
        advice = LIST_MESSAGES if field not in row and conversations.is_message(row) else fix
        text = field_value(place, row, [field], advice)
        if conversations.is_conversation(field, text, row):
            with located(place):
                text = conversations.Conversation(text, row, tokenizer)
        if text is None or text != text:  # pandas has NaN for an empty cell.
            text = ""
        if not isinstance(text, str):
            raise InputError(
                f'{place}: "{field}" is {text!r:.40}, not text; give each row one text, or {fix}'
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f'{place}: "{field}" has half a surrogate pair; fix it') from None
        kinds |= {type(text)} if text else set()
        if len(kinds) > 1:
            raise InputError(f"{place}: the rows mix texts and conversations; keep one kind")
        yield text


def _hub_text(
    source: str, split: str, settings: LanguageSettings, tokenizer: ModelTokenizer | None
) -> Text:
    field, encoding = settings.field or DEFAULT_FIELD, settings.encoding
    dataset = hub.DataSet.parse(source, split)
    loader = cache(dataset.loader)

    def read() -> Iterator[str]:
        if loader() == "csv":  # By default, a text such as "NA" or "007" would not stay text.
            as_text = {"converters": {field: str}, "keep_default_na": False, "na_values": [""]}
            return documents(dataset.rows(encoding=encoding, **as_text), settings.field, tokenizer)
        if loader() != "text":
            return documents(conversations.unfilled(dataset.rows()), settings.field, tokenizer)
        # The rows are the lines of plain files, so they are joined again as running text.
        lines = documents(dataset.rows(keep_linebreaks=True, encoding=encoding), field)
        return running_text([line.removeprefix("\ufeff")] for line in lines)

    return Text(source, read, lambda: loader() != "text", dataset.key(), encoding)


def _holds_records(file: Path, field: str, encoding: str) -> bool:
    """Return whether a file is a table. A JSON file of settings among source code is not."""
    if (suffix := format_suffix(file)) != ".json":
        return suffix in TABLES
    try:
        rows = [row for _, row in islice(read_rows(file, encoding, [field]), 2)]
    except InputError:
        return False
    return len(rows) > 1 or any(field in row for row in rows)


def _looks_like_table(file: Path, field: str, encoding: str) -> bool:
    start = next(read_blocks(file, encoding), "")[:BLOCK]
    return bool(_JSON_START.match(start) or find_delimiter(start.partition("\n")[0], [field]))


def open_text(
    source: str,
    split: str,
    settings: LanguageSettings,
    folder: Path,
    tokenizer: ModelTokenizer | None = None,
) -> Text:
    """Open a text. Conversations need the `tokenizer` of a released model, for its template."""
    field, encoding = settings.field or DEFAULT_FIELD, settings.encoding
    if source.startswith(hub.PREFIX):
        return _hub_text(source, split, settings, tokenizer)
    found = find_files(source, folder)
    if (folder / expand_home(source)).is_dir() and all(map(is_documentation, found)):
        raise InputError(f"{source} holds only documentation, such as {found[0].name}; add text")
    ignored = documentation(found)
    files = tuple(file for file in found if file not in ignored)
    notes: tuple[str, ...] = ()
    if ignored:
        notes = (f"{and_others(ignored)} is documentation, and is left out",)
    if not (plain := [file for file in files if format_suffix(file) not in TABLES]):

        def rows(file: Path) -> Rows:
            found = read_rows(file, encoding, _fields(settings.field))
            return conversations.unfilled(found) if format_suffix(file) in COLUMNAR else found

        def read_documents() -> Iterator[str]:
            return documents(chain.from_iterable(map(rows, files)), settings.field, tokenizer)

        key = content_key(files)
        return Text(source, read_documents, lambda: True, key, encoding, files, notes)
    if split == "train":  # `with_unseen_end` keeps its documentation out of the other splits.
        files, notes = tuple(found), ()
    key = digest(content_key(files), [file.name for file in files])
    data = (file for file in files if file not in ignored)
    if table := next((file for file in data if _holds_records(file, field, encoding)), None):
        suffixes = table.name.removeprefix(uncompressed_path(table).stem)
        raise InputError(
            f"{source} mixes records, such as {table}, with other files, such as {plain[0]}; "
            f"name one kind with a glob, such as *{suffixes}"
        )
    if settings.field and split == "train":
        raise InputError(
            f"{source} is plain text; drop `field`, or give the files a suffix such as .jsonl"
        )
    if suspects := [file for file in files if _looks_like_table(file, field, encoding)]:
        notes += (
            f"{and_others(suspects)} looks like JSON or a table, but is read as plain text; to "
            "read only its text field, give it a suffix such as .jsonl or .tsv, and name it alone",
        )

    def read() -> Iterator[str]:
        return running_text(read_blocks(file, encoding) for file in files)

    return Text(source, read, lambda: False, key, encoding, files, notes)


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """Cut text into pieces that can be tokenized separately.

    The cuts fall between words, at positions that do not depend on the sizes of the blocks.
    """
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
