"""Finding a model by what a user types. It reads files, so a served page must not call it."""

from pathlib import Path

from orchestrator.sizing.architecture import Architecture
from orchestrator.sizing.hub import HUB_NAME, fetch_config
from orchestrator.sizing.presets import PRESET_NAMES, from_preset
from orchestrator.sizing.released import MAX_CONFIG_BYTES, from_config
from workers.errors import InputError, located


def _read(source: str) -> bytes:
    path, limit = Path(source), MAX_CONFIG_BYTES + 1
    try:
        if path.is_dir():
            path /= "config.json"
            if not path.exists():
                raise InputError("this folder has no config.json; give a model's folder or file")
        name = HUB_NAME.fullmatch(source)
        if name and not path.exists() and path.suffix.lower() != ".json":
            return fetch_config(name[1], name[2] or "main", limit)
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise InputError(
            f"{error.strerror}; give a config.json, its folder, a hub name such as "
            f"openai-community/gpt2, or a preset: {', '.join(PRESET_NAMES)}"
        ) from None


def load_architecture(source: str) -> Architecture:
    """A preset, else a config.json or its folder, else a hub name with an optional @revision."""
    if not source.strip():
        raise InputError("name a config.json, its folder, a model on the hub or a preset")
    looks_like_preset = source.lower().startswith("paper-") and "/" not in source
    with located(source):
        if source.lower() in PRESET_NAMES or (
            looks_like_preset and not Path(source[:255]).exists()
        ):
            return from_preset(source)
        return from_config(_read(source))
