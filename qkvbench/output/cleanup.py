"""What `remove` and `prune` show, and the question that they ask before they free it."""

import sys

import typer

from orchestrator.analysis.display import format_bytes
from orchestrator.driver.storage_location import choose_storage
from orchestrator.models.cleanup import Cleaner, Cleanup
from orchestrator.store.connection import locate
from qkvbench.output.formats import Format, print_records, say
from workers.errors import InputError


def open_cleaner(db: str, storage: str | None, suite: str | None, history: bool = False) -> Cleaner:
    return Cleaner(store := locate(db), choose_storage(storage, store), say, suite, history)


def file_records(cleaner: Cleaner, cleanup: Cleanup) -> list[dict[str, object]]:
    storage = cleaner.storage
    files = sorted(cleanup.files.items())
    return [{"file": storage.location(*file), "bytes": size} for file, size in files if storage]


def _files_in_words(cleaner: Cleaner, cleanup: Cleanup) -> str:
    count, size = len(cleanup.files), format_bytes(sum(cleanup.files.values()))
    place = f" in {cleaner.storage}" if cleaner.storage else ""
    return f"{count:,} {'file' if count == 1 else 'files'} ({size}){place}"


def _confirmed() -> bool:
    try:
        return typer.confirm("Go on? This cannot be undone.", err=True)
    except typer.Abort:
        if sys.stdin.isatty():
            return False
        raise InputError("there is nobody to ask, so nothing was freed; pass --yes") from None


def show_and_free(cleaner: Cleaner, yes: bool, dry_run: bool) -> None:
    cleanup = cleaner.preview()
    if cleanup.files:
        print_records(file_records(cleaner, cleanup), Format.TABLE)
    files = _files_in_words(cleaner, cleanup)
    for (store, its_list), count in cleanup.other_stores.items():
        say(
            f"Of the files that this store can give up, {store} still needs {count:,}. If that "
            f"store is gone, delete {its_list}, and `qkvbench prune` frees them."
        )
    if cleaner.suite is not None:
        shared = f" {cleanup.shared_jobs:,} more stay, since another suite needs them too."
        say(
            f'Removing "{cleaner.suite}" frees {files}, and forgets {len(cleanup.jobs):,} jobs, '
            f"of which {cleanup.results:,} have a result.{shared if cleanup.shared_jobs else ''}"
        )
    elif cleaner.history and (cleanup.files or cleanup.shared_files):
        say(f"No suite's latest plan needs these {files}. Their results stay in the store.")
    elif cleanup.files:
        say(f"No stored run refers to these {files}.")
    else:
        more = "" if cleaner.history else " With --history, the files of earlier plans go too."
        say(f"There is nothing to free in {cleaner.storage or 'the storage'}.{more}")
        return
    if dry_run:
        return
    if not (yes or _confirmed()):
        say("Nothing was freed.")
        raise typer.Exit(1)
    removed = f'Removed "{cleaner.suite}". ' if cleaner.suite is not None else ""
    say(f"{removed}Freed {_files_in_words(cleaner, cleaner.free(cleanup))}.")
