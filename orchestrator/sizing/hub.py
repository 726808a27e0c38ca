"""One config.json from the Hugging Face Hub, under the settings that its own client follows."""

import os
import re
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from workers.errors import InputError

HUB_NAME = re.compile(r"(\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?)(?:@(\w[\w.-]{0,95}))?", re.ASCII)
TIMEOUT_SECONDS = 5.0
_INSTEAD = "or download its config.json and give the file"


class _TokenStaysHome(HTTPRedirectHandler):
    def redirect_request(self, req: Request, *args: Any, **kwargs: Any) -> Request | None:
        onward = super().redirect_request(req, *args, **kwargs)
        if onward and urlsplit(onward.full_url)[:2] != urlsplit(req.full_url)[:2]:
            onward.remove_header("Authorization")
        return onward


def _home() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("HF_HOME") or f"{caches}/huggingface").expanduser()


def _headers() -> dict[str, str]:
    token = os.environ.get("HF_TOKEN", "")
    with suppress(OSError, UnicodeError):
        token = token or (_home() / "token").read_text("ascii")
    token = token.strip()
    # A malformed token would be quoted in the error that it causes.
    return {"Authorization": f"Bearer {token}"} if re.fullmatch(r"[!-~]+", token) else {}


def _downloaded(name: str, revision: str, limit: int) -> bytes:
    """The copy that the Hub's own client has left in its cache."""
    root = Path(os.environ.get("HF_HUB_CACHE") or _home() / "hub")
    folder = root / f"models--{name.replace('/', '--')}"
    try:
        reference = folder / "refs" / revision
        commit = reference.read_text("ascii").strip() if reference.exists() else revision
        with (folder / "snapshots" / commit / "config.json").open("rb") as file:
            return file.read(limit)
    except (OSError, ValueError):
        raise InputError(
            f"no such file, and HF_HUB_OFFLINE rules out the hub; unset it, {_INSTEAD}"
        ) from None


def fetch_config(name: str, revision: str, limit: int) -> bytes:
    """At most `limit` bytes of a model's config.json. Nothing else is fetched."""
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes"):
        return _downloaded(name, revision, limit)
    hub = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    try:
        request = Request(f"{hub}/{name}/resolve/{quote(revision)}/config.json", None, _headers())
        with build_opener(_TokenStaysHome).open(request, timeout=TIMEOUT_SECONDS) as response:
            return bytes(response.read(limit))
    except HTTPError as error:
        error.close()
        advice = "try again later"
        if error.code in (401, 403, 404):
            advice = "check the name, set HF_TOKEN if the model is gated or private"
        raise InputError(
            f"no such file, and {hub} answered {error.code}; {advice}, {_INSTEAD}"
        ) from None
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(
            f"no such file, and {hub} cannot be reached ({getattr(error, 'reason', error)}); "
            f"check the network, {_INSTEAD}"
        ) from None
