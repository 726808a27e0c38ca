"""Finding a user's files, and reading them as text a block at a time."""

import codecs
import glob
import gzip
import sysconfig
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from workers.data.arrays import file_hash
from workers.errors import InputError, suggest
from workers.spec.base import digest

BUILTIN = "builtin:python"
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
BLOCK = 2**16  # characters
MAX_LINE = 2**26
COSTLY_BYTES = 2**28  # `plan` does not prepare more than this

# No text holds a NUL. So it can stand for what does not decode, and one check finds both, by line.
codecs.register_error("qkvbench.nul", lambda error: ("\0", getattr(error, "end", 0)))


def _standard_library() -> list[Path]:
    """In a scrambled order, so that the held-out end is a sample of the modules."""
    root = Path(sysconfig.get_path("stdlib"))
    tops = [top for top in root.iterdir() if top.name not in NOT_LIBRARY]
    files = [file for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top])]
    names = [
        name
        for name in (file.relative_to(root) for file in files if file.suffix == ".py")
        if not NOT_LIBRARY.intersection(name.parts)
        and not name.parts[0].startswith(("_sysconfigdata", "config-"))  # these differ by machine
    ]
    return [root / name for name in sorted(names, key=lambda name: digest(name.as_posix()))]


def find_files(source: str, folder: Path) -> list[Path]:
    """A file, or what a folder or a glob holds, in the order of the names, hidden files aside."""
    if source.startswith("builtin:"):
        if source != BUILTIN:
            raise InputError(f'unknown corpus "{source}"; {suggest(source, [BUILTIN])}')
        return _standard_library()
    pattern = Path(source).expanduser()
    path = folder / pattern
    if path.is_file():
        return [path]
    root, pattern = (path, Path("**")) if path.is_dir() else (folder, pattern)
    # Unlike `Path.glob`, this skips hidden files and takes absolute patterns.
    names = glob.glob(str(pattern), root_dir=root, recursive=True)  # noqa: PTH207
    files = [root / name for name in sorted(names) if (root / name).is_file()]
    if not files:
        raise InputError(
            f"no file at {path}; name a file, a folder or a glob, relative to the suite file"
        )
    return files


def plain_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_costly(files: Sequence[Path]) -> bool:
    return sum(file.stat().st_size for file in files) > COSTLY_BYTES


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: not a whole gzip file ({error}); fetch it again") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; make it readable") from None


def content_key(files: Sequence[Path]) -> str:
    """By content and not by date, so that an edit is never missed and a move is no edit."""
    hashes = []
    for file in files:
        with _readable(file):
            hashes.append((plain_suffix(file), file_hash(file)))
    return digest(hashes)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    with _readable(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as f:
        yield f


def read_blocks(path: Path, encoding: str) -> Iterator[str]:
    """With Unix line ends and no byte-order mark."""
    way_out = "save it as UTF-8, set the task's `encoding`, or leave it out with a glob"
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    line, mark = 1, "\ufeff"
    with _readable(path), opener(path, "rt", encoding=encoding, errors="qkvbench.nul") as file:
        try:
            while block := file.read(BLOCK):
                if "\0" in block:
                    line += block.count("\n", 0, block.index("\0"))
                    problem = f"not {encoding} text, but binary or in another encoding"
                    raise InputError(f"{path}, line {line}: {problem}; {way_out}")
                line += block.count("\n")
                yield block.removeprefix(mark)
                mark = ""
        except UnicodeError as error:
            raise InputError(f"{path}, line {line}: {error}; {way_out}") from None


def read_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Each line's number and text. Only a line end ends one, not a Unicode separator."""
    number, begun = 0, list[str]()
    for block in read_blocks(path, encoding):
        *ends, rest = block.split("\n")
        for end in ends:
            number += 1
            yield number, "".join((*begun, end))
            begun.clear()
        begun.append(rest)
        if len(begun) * BLOCK > MAX_LINE:
            raise InputError(f"{path}, line {number + 1}: over {MAX_LINE:,} characters; split it")
    if any(begun):
        yield number + 1, "".join(begun)
