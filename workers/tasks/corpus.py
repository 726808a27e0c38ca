"""From text files to the three token streams of a language task."""

import glob
import hashlib
import sysconfig
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workers.errors import InputError, located, suggest
from workers.spec.base import digest
from workers.spec.jobs import Holdout, LanguageData

MAX_CORPUS_BYTES = 4 * 2**30  # it is held in memory
BUILTIN = "builtin:python"
BYTES_VOCAB = 256
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


@dataclass(frozen=True)
class Split:
    tokens: NDArray[np.uint8]
    text_bytes: int


@dataclass(frozen=True)
class Corpus:
    train: Split
    validation: Split
    test: Split
    start_token: int = ord("\n")
    """Stands before a held-out split, so that its first token is scored too."""

    @cached_property
    def data(self) -> LanguageData:
        splits = (self.train, self.validation, self.test)
        hashes = [hashlib.sha256(split.tokens.data).hexdigest() for split in splits]
        return LanguageData(tokenizer="bytes", vocab=BYTES_VOCAB, fingerprint=digest(*hashes))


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
            f"no file at {path}; name a text file, a folder or a glob, relative to the suite file"
        )
    return files


def _read_file(path: Path, encoding: str) -> bytes:
    way_out = "save it as UTF-8, set the task's `encoding`, or leave it out with a glob"
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not {encoding} text; {way_out}") from None
    except UnicodeError as error:
        raise InputError(f"{path}: {error}; {way_out}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; make it readable") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or UTF-16; {way_out}")
    return text.encode()


def read_text(source: str, folder: Path, encoding: str) -> bytes:
    """All of a source as UTF-8 with Unix line ends. Each file starts on a line of its own."""
    files = find_files(source, folder)
    size = sum(file.stat().st_size for file in files)
    if size > MAX_CORPUS_BYTES:
        raise InputError(f"{source} has {size:,} bytes, over {MAX_CORPUS_BYTES:,}; name less of it")
    text = bytearray()
    for file in files:
        if text and not text.endswith(b"\n"):
            text += b"\n"
        text += _read_file(file, encoding)
    if not text or text.isspace():
        raise InputError(f"{source} is empty; name a file with text in it")
    return bytes(text)


def load_corpus(
    sources: dict[str, str], folder: Path, holdout: Holdout, encoding: str = "utf-8"
) -> Corpus:
    """`sources` has "corpus", and "validation" and "test" where they are given."""
    texts: dict[str, memoryview] = {}
    for key, source in sources.items():
        with located(key):
            texts[key] = memoryview(read_text(source, folder, encoding))
            if key != "corpus":
                _refuse_overlap(source, sources["corpus"], folder)
    text = texts["corpus"]
    held = max(1, min(round(len(text) * holdout.fraction), holdout.max_bytes))
    for key in ("test", "validation"):
        if key not in texts:
            cut = len(text) - held
            while cut > 0 and text[cut] & 0xC0 == 0x80:  # not inside a character
                cut -= 1
            text, texts[key] = text[:cut], text[cut:]
    parts = (text, texts["validation"], texts["test"])
    train, validation, test = (Split(np.frombuffer(part, np.uint8), len(part)) for part in parts)
    return Corpus(train, validation, test)


def _refuse_overlap(held_out: str, corpus: str, folder: Path) -> None:
    trained = {file.resolve() for file in find_files(corpus, folder)}
    for file in find_files(held_out, folder):
        if file.resolve() in trained:
            raise InputError(
                f"{file} is also in the corpus, so it would be trained on; narrow the corpus "
                "with a glob, or drop this key to hold out the corpus's end"
            )
