"""Removes absolute paths, host names and user names from an export that is to be published."""

import getpass
import json
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, select

from orchestrator.store.tables import compared, jobs, planned_runs, plans, runs, timed_cells
from workers.errors import headline

_ROOT = r"(/|~[\w.-]*/|[A-Za-z]:[/\\])"
# Within a text, a slash begins a path only after a quote, or if it is no division.
ABSOLUTE = re.compile(
    rf"""^(hf:)?{_ROOT}|^~[\w.-]*$|\b(?!https)\w+://|["']{_ROOT}\w|[\s=:(]{_ROOT}[\w.-]+[/\\]"""
)
LIKE_A_FILE = re.compile(r"/|\.[a-z]+$")
HOME = re.compile(r"^(.*?/(home|Users)/|~)[^/]*")
EXCEPTION = re.compile(r"[\w.]*(Error|Exception)\b")
LEFT_OUT = "a slim export leaves out"


def _private_names(store: Connection) -> re.Pattern[str]:
    """Return a pattern for the name of this user, and of any host that ran one of the jobs."""
    hosts = {platform.node(), *store.scalars(select(jobs.c.provenance["host"].as_string()))}
    names = {*filter(None, hosts)}
    names |= {name.partition(".")[0] for name in names if not name[0].isdigit()}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<![^\W_])({choices})(?![^\W_])", re.IGNORECASE)


def _public_source(source: str, private: re.Pattern[str]) -> str:
    note = f"# {LEFT_OUT} this line, since it names a path or a machine or its owner"
    lines = source.split("\n")
    return "\n".join(note if ABSOLUTE.search(x) or private.search(x) else x for x in lines)


def _is_private_path(text: str, private: re.Pattern[str]) -> bool:
    return bool(ABSOLUTE.search(text) or (LIKE_A_FILE.search(text) and private.search(text)))


def _public(value: Any, private: re.Pattern[str]) -> Any:
    """Return JSON data in which each private path is cut down to its last part."""
    match value:
        case {"kind": "plugin", "source": source, "settings": settings}:
            own = {
                "source": _public_source(source, private),
                "settings": json.dumps(_public(json.loads(settings), private)),
                "file": private.sub("private", value.get("file", "plugin.py")),
                "modules": [
                    [private.sub("private", path), _public_source(text, private)]
                    for path, text in value.get("modules", ())
                ],
            }
            return value | own
        case {"kind": "released", "location": str(at)} if at != _public(at, private):
            return value | {"location": ""}  # its last part would pass for a name on the hub
        case dict():
            return {key: _public(each, private) for key, each in value.items()}
        case list():
            return [_public(each, private) for each in value]
        case str() if _is_private_path(value, private):
            return private.sub("private", Path(HOME.sub("home", value.replace("\\", "/"))).name)
    return value


def _public_error(error: str | None, status: str | None) -> str | None:
    """Keep only the kind of an error, since a library's message may name anything at all."""
    if not error or status == "diverged":
        return error
    kind = EXCEPTION.match(headline(error))
    return f"{kind[0]}: {LEFT_OUT} the message" if kind else f"{LEFT_OUT} the message"


def redact(export: Connection, store: Connection) -> None:
    """Redact an export of `store`. The old values stay in its free pages until it is vacuumed."""
    private = _private_names(store)
    export.execute(runs.update().values(weights=None, matrices=None))
    for job in export.execute(select(jobs.c.id, jobs.c.spec, jobs.c.provenance)).all():
        kept = job.provenance and {
            key: value for key, value in job.provenance.items() if key not in ("host", "pid")
        }
        values = _public({"spec": job.spec, "provenance": kept}, private)
        export.execute(jobs.update().filter_by(id=job.id).values(values))
    for plan_id, settings in export.execute(select(plans.c.id, plans.c.settings)).all():
        public = _public(settings, private)
        export.execute(plans.update().filter_by(id=plan_id).values(settings=public))
    for model in export.scalars(select(planned_runs.c.model).distinct()).all():
        public = _public(model, private)
        for table in (planned_runs, compared):
            export.execute(table.update().filter_by(model=model).values(model=public))
    for table in (jobs, timed_cells):
        for error, status in export.execute(select(table.c.error, table.c.status).distinct()).all():
            failed = table.update().filter_by(error=error, status=status)
            export.execute(failed.values(error=_public_error(error, status)))
