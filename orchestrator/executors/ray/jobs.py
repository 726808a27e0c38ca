"""Starts a driver on a cluster through Ray's Jobs API, and follows it from any machine."""

import re
import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from orchestrator.executors.ray.cluster import (
    NO_REPORTS,
    environment,
    missing_token,
    require_listening,
    without_info_logs,
)
from orchestrator.store.text import without_colours
from workers.errors import InputError, headline, suggest
from workers.spec.events import Status

PREFIX = "qkvbench-"
POLL_SECONDS = 0.5
STATUSES: dict[str, Status] = {
    "PENDING": "pending",
    "RUNNING": "running",
    "SUCCEEDED": "done",
    "FAILED": "failed",
    "STOPPED": "cancelled",
}
UNDER_WAY = ("pending", "running")
RAY_INFO_LINE = re.compile(r"^[\d-]{10} [\d:,]{12}\s+INFO \S+:\d+ -- .*\n?", re.MULTILINE)
# Where a driver says why it failed. A traceback that continues a chain is no new start.
FAILURE = re.compile(
    r"^(error: |Failed: |Stopped early: ).*"
    r"|(?<!exception:\n\n)(?<!occurred:\n\n)^(?=Traceback \(most recent call last\))",
    re.MULTILINE,
)


def _time(milliseconds: int | None) -> str | None:
    if milliseconds is None:
        return None
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _latest(log: str, has_failed: bool) -> str:
    """Return the last reason for failure in a failed driver's log, or else its last line."""
    if not (has_failed and (found := list(FAILURE.finditer(log)))):
        return log.strip().rpartition("\n")[2]
    return found[-1][0] or headline(log[found[-1].start() :])


def _reason_for_failure(job: Any) -> str | None:
    """Return why a driver ended, if it had no chance to say so in its log."""
    if STATUSES[job.status.value] != "failed":
        return None
    if (code := job.driver_exit_code) is None:  # it never started, or Ray lost track of it
        reason = " ".join(without_colours(job.message or "Ray gives no reason").split())
        return f"the driver was lost: {reason[:300]}"
    # Ray gives a signal's number as negative, and a shell in between adds 128 to it.
    number = -code if code < 0 else code - 128
    if number not in list(signal.Signals) or code == 130:  # 130 is our own "interrupted"
        return None
    cause = ", perhaps for lack of memory on the head" if number == signal.SIGKILL else ""
    return f"the driver was killed by {signal.Signals(number).name}{cause}; submit it again"


class JobServer:
    """A cluster's dashboard, which serves the Jobs API."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        except (ValueError, KeyError):
            parts, port = urlsplit(""), 0
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise InputError("--address: give the URL of Ray's dashboard, such as http://HEAD:8265")
        self.url = parts.geturl().rstrip("/")
        require_listening(self.url, parts.hostname, port)
        with self.requesting():
            from ray.job_submission import JobSubmissionClient

            self.client: Any = JobSubmissionClient(self.url)

    @contextmanager
    def requesting(self) -> Iterator[None]:
        """Wrap calls of Ray's client, so that their errors become `InputError`s."""
        # Ray would prefer an address in the environment to the one that we give it.
        no_address = {"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}
        with environment(NO_REPORTS | no_address), without_info_logs():
            from ray.exceptions import AuthenticationError

            try:
                yield
            except AuthenticationError:
                raise missing_token(self.url) from None
            except (OSError, RuntimeError) as error:
                reason = headline(str(error))[:300]
                raise InputError(
                    f"--address {self.url}: {reason}; check that this is Ray's dashboard"
                ) from None

    def submit(self, entry: str, bundle: Path, metadata: dict[str, str]) -> "Submission":
        name = PREFIX + secrets.token_hex(4)
        with self.requesting():
            self.client.submit_job(
                entrypoint=entry,
                submission_id=name,
                runtime_env={"working_dir": str(bundle)},
                metadata=metadata,
            )
        return Submission(self, name)

    def submissions(self) -> list["Submission"]:
        """Return the cluster's qkvbench submissions, the latest first."""
        with self.requesting():
            jobs = sorted(self.client.list_jobs(), key=lambda job: -(job.start_time or 0))
        names = (job.submission_id or "" for job in jobs)
        return [Submission(self, name) for name in names if name.startswith(PREFIX)]

    def find(self, name: str) -> "Submission":
        known = {each.id: each for each in self.submissions()}
        if name not in known:
            way_out = suggest(name, list(known)[:20]) if known else "it has none at all"
            raise InputError(f'{self.url} has no submission "{name}"; {way_out}')
        return known[name]


@dataclass(frozen=True)
class Submission:
    """A suite that a cluster runs by itself."""

    server: JobServer
    id: str

    def status(self) -> Status:
        with self.server.requesting():
            return STATUSES[self.server.client.get_job_status(self.id).value]

    def logs(self) -> str:
        with self.server.requesting():
            log = self.server.client.get_job_logs(self.id)
        return RAY_INFO_LINE.sub("", without_colours(log))

    def describe(self) -> dict[str, object]:
        with self.server.requesting():
            job = self.server.client.get_job_info(self.id)
        status, log = STATUSES[job.status.value], self.logs().strip() or job.message or ""
        return {
            "id": self.id,
            "suite": job.metadata.get("suite"),
            "status": status,
            "started": _time(job.start_time),
            "ended": _time(job.end_time),
            "store": job.metadata.get("store"),
            "latest": _reason_for_failure(job) or _latest(log, status == "failed"),
        }

    def wait(self) -> Status:
        while (status := self.status()) in UNDER_WAY:
            time.sleep(POLL_SECONDS)
        return status

    def follow(self) -> Iterator[str]:
        """Yield the log line by line, until the submission ends."""
        seen, running = 0, True
        while running:
            running = self.status() in UNDER_WAY
            *lines, unfinished = self.logs().split("\n")
            yield from lines[seen:]
            seen = max(seen, len(lines))
            if running:
                time.sleep(4 * POLL_SECONDS)
            elif unfinished:
                yield unfinished

    def cancel(self) -> Status:
        """Stop the submission. Its results stay stored, and submitting it again resumes it."""
        with self.server.requesting():
            self.server.client.stop_job(self.id)
        return self.wait()
