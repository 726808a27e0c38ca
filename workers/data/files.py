"""Finds a user's files, decompresses them, and reads them as text a block at a time."""

import codecs
import glob
import io
import json
import re
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from fsspec.compression import compr as DECOMPRESSORS

from workers.data.arrays import file_hash
from workers.data.paths import expand_home
from workers.errors import InputError, suggest
from workers.spec.base import digest

BUILTIN = "builtin:python"
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
BLOCK = 2**16  # characters
MAX_LINE = 2**26
COSTLY_BYTES = 2**28  # `plan` does not prepare more than this.
LFS_POINTER = b"version https://git-lfs.github.com/spec/"

COMPRESSIONS = {  # A file's suffix gives fsspec's name for its compression.
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".lzma": "lzma",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".zip": "zip",
}
# Files made with `zstd --long=31` need a window of 2**31 bytes. 100 is ZSTD_d_windowLogMax.
ZSTD_LONG_WINDOW = {100: 31}
NOT_TEXT = {
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar"), "an archive; unpack it, and name the folder"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), 'a spreadsheet; save it as "CSV UTF-8"'),
}
# The files that describe a data set. A usual word such as "authors" counts only in capitals.
_DOCUMENTATION = re.compile(
    r"(?i:(readme([._-][\w-]+)?|(un)?licen[cs]e|copying|copyright|notice|citation|changelog|"
    r"checksums|(md5|sha\d+)sums?|_success)(\.(md|markdown|txt|rst|cff|bib|html))?|"
    r".*\.(md5|sha\d+)|dataset_(infos?|dict)\.json|thumbs\.db|desktop\.ini)|"
    r"(LICEN[CS]E|COPYING)[._-].*|"
    r"(AUTHORS|CONTRIBUTORS|CONTRIBUTING|CODE_OF_CONDUCT|CHANGES|DATASHEET)(\.(md|txt|rst))?"
)

# Text never contains NUL. Undecodable bytes become NUL, so that one check finds the line of either.
codecs.register_error("qkvbench.nul", lambda error: ("\0", getattr(error, "end", 0)))


def _standard_library() -> list[Path]:
    """Return Python's modules in a fixed shuffled order, so that the end is a fair sample."""
    root = Path(sysconfig.get_path("stdlib"))
    tops = [top for top in root.iterdir() if top.name not in NOT_LIBRARY]
    files = [file for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top])]
    names = [
        name
        for name in (file.relative_to(root) for file in files if file.suffix == ".py")
        if not NOT_LIBRARY.intersection(name.parts)
        and not name.parts[0].startswith(("_sysconfigdata", "config-"))  # These differ by machine.
    ]
    return [root / name for name in sorted(names, key=lambda name: digest(name.as_posix()))]


def find_files(source: str, folder: Path) -> list[Path]:
    """Return the files that a path or a glob names, sorted by name, without hidden ones."""
    if source.startswith("builtin:"):
        if source != BUILTIN:
            raise InputError(f'unknown corpus "{source}"; {suggest(source, [BUILTIN])}')
        return _standard_library()
    pattern = expand_home(source)
    path = folder / pattern
    with reading(path):
        if path.is_file():
            return [path]
        root, pattern = (path, Path("**")) if path.is_dir() else (folder, pattern)
        # Unlike `Path.glob`, this skips hidden files and takes absolute patterns.
        names = glob.glob(str(pattern), root_dir=root, recursive=True)  # noqa: PTH207
        found = [root / name for name in sorted(names)]
        if broken := [each for each in found if each.is_symlink() and not each.exists()]:
            raise InputError(f"{broken[0]} is a link to a missing file; fetch it or remove it")
        files = [each for each in found if each.is_file()]
    if not files:
        raise InputError(
            f"no file at {path}; name a file, a folder or a glob, relative to the suite file"
        )
    return files


def is_documentation(file: Path) -> bool:
    if file.name == "state.json":  # `Dataset.save_to_disk` writes both.
        return file.with_name("dataset_info.json").exists()
    return bool(_DOCUMENTATION.fullmatch(uncompressed_path(file).name))


def documentation(files: Sequence[Path]) -> list[Path]:
    """Return the files that describe the others. If there are no others, all are data."""
    return [] if all(map(is_documentation, files)) else list(filter(is_documentation, files))


def and_others(names: Sequence[object]) -> str:
    return f"{names[0]} (and {len(names) - 1:,} more)" if names[1:] else str(names[0])


def uncompressed_path(path: Path) -> Path:
    """Return the path without its compression suffix, if it has one."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def format_suffix(path: Path) -> str:
    """Return the lower-case suffix that tells a file's format, such as `.csv` for `a.CSV.gz`."""
    if path.suffix.lower() == ".zip":
        return Path(_zip_member(path)).suffix.lower() or uncompressed_path(path).suffix.lower()
    return uncompressed_path(path).suffix.lower()


def _zip_member(path: Path) -> str:
    """Return the name of the only file in a zip archive. Folders and hidden files do not count."""
    require_fetched(path)
    with reading(path), ZipFile(path) as archive:
        files = [member.filename for member in archive.infolist() if not member.is_dir()]
    names = [name for name in files if not Path(name).name.startswith(".")]
    if len(names) != 1:
        raise InputError(
            f"{path} holds {len(names):,} files, not one; unpack it, and name the folder"
        )
    return names[0]


def is_costly(files: Sequence[Path]) -> bool:
    return sum(file.stat().st_size for file in files) > COSTLY_BYTES


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to open or decompress the file into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The decompressors' errors share no narrower class.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: {error.strerror}; check the path and permissions") from None
        if compression := COMPRESSIONS.get(path.suffix.lower()):
            raise damaged_error(path, compression, error) from None
        raise


def damaged_error(path: Path, kind: str, cause: Exception) -> InputError:
    return InputError(f"{path}: not a complete {kind} file ({cause}); fetch it again")


def require_fetched(path: Path) -> None:
    """Refuse the small pointer file that a clone without Git LFS has in place of the data."""
    with reading(path), path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(
                f"{path} is a Git LFS pointer, not the file itself; install Git LFS, and run "
                "`git lfs pull` in its repository"
            )


def content_key(files: Sequence[Path]) -> str:
    """Return a hash of the files' contents, which changes on every edit but not on a move."""
    hashes = []
    for file in files:
        require_fetched(file)
        with reading(file):
            hashes.append((uncompressed_path(file).suffix.lower(), file_hash(file)))
    return digest(hashes)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading, and decompress it if its suffix names a compression."""
    require_fetched(path)
    compression = COMPRESSIONS.get(path.suffix.lower())
    with reading(path), path.open("rb") as raw:
        options: dict[str, object] = {}
        if raw.peek().startswith(b"PAR1"):  # A name such as a.parquet.gzip tells the inner codec.
            compression = None
        elif compression == "zip":
            options["filename"] = _zip_member(path)
        elif compression == "zstd":
            options["options"] = ZSTD_LONG_WINDOW
        with DECOMPRESSORS[compression](raw, mode="rb", **options) as file:
            yield file


def read_blocks(path: Path, encoding: str) -> Iterator[str]:
    """Yield a file's text in blocks of whole lines, with Unix line endings and without a BOM."""
    if problem := NOT_TEXT.get(format_suffix(path)):
        raise InputError(f"{path} is {problem}")
    line, mark = 1, "\ufeff"
    with open_bytes(path) as file, io.TextIOWrapper(file, encoding, "qkvbench.nul") as text:
        try:
            while block := text.read(BLOCK) + text.readline(MAX_LINE):
                line += block.partition("\0")[0].count("\n")
                if "\0" in block:
                    raise UnicodeError
                yield block.removeprefix(mark)
                mark = ""
        except UnicodeError:
            raise InputError(
                f"{path}, line {line}: not {encoding} text, but binary or in another encoding; "
                "save it as UTF-8, set the task's `encoding`, or leave it out with a glob. If it "
                "is compressed or a table, give it the suffix of its format"
            ) from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield each line's text. Unicode's other line separators do not end a line."""
    for block in read_blocks(path, encoding):
        if len(block) >= MAX_LINE:
            raise InputError(f"{path} has a line of over {MAX_LINE:,} characters; split it")
        yield from block.removesuffix("\n").split("\n")


def read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file of settings."""
    text = "".join(read_blocks(path, "utf-8"))
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError) as error:
        raise InputError(f"{path}: not a JSON object ({error}); fix it, or remove it") from None
