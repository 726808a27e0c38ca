"""Has transformers fill in a config, in a process of its own that serves all later requests.

Where torch is installed, transformers imports it for any config, which takes seconds. A separate
process can hide torch from it, and can be given limits, since a config class builds lists of
whatever length the config asks for. That process runs this file, which imports nothing of ours.
"""

import dataclasses
import json
import linecache
import os
import re
import resource
import signal
import subprocess
import sys
import textwrap
import threading
import traceback
from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn

_CPU_SECONDS = 2
_SPARE_BYTES = 2**29
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "critical"}
# Some config classes compute these on access, and then cannot be given them.
_PROPERTIES = "num_hidden_layers", "head_dim", "layer_types", "layers_block_type"
_lock = threading.Lock()


@cache
def _process(_parent: int) -> subprocess.Popen[bytes]:
    """Start the process, which ends with its parent. A fork has another id, and gets its own."""
    return subprocess.Popen(
        [sys.executable, "-P", "-W", "ignore", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | _ENVIRONMENT,
        start_new_session=True,
    )


def fill_in(model_type: str, values: Mapping[str, object], is_section: bool) -> dict[str, Any]:
    """Return `_describe`'s answer, or else an `error` and the `keys` that may have caused it."""
    try:
        request = json.dumps([model_type, values, is_section], default=dict).encode()
    except (RecursionError, TypeError, ValueError) as error:
        return {"error": str(error), "keys": []}
    with _lock:
        if _process(os.getpid()).poll() is not None:
            _process.cache_clear()
        process = _process(os.getpid())
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(request + b"\n")
            process.stdin.flush()
            answer: dict[str, Any] = json.loads(process.stdout.readline())
        except BaseException:  # An answer that was left unread would go to the next request.
            process.kill()
            process.communicate()
            raise
    return answer


class _Default(int):
    """A default size. The type shows afterwards whether another key has replaced it."""


def _attributes(config: Any) -> dict[str, Any]:
    config.allow_global_per_layer_attribute_access = True
    names = [*vars(config), *config.attribute_map, *_PROPERTIES]
    found = {name: getattr(config, name) for name in names if hasattr(config, name)}
    return found | {"per_layer_config": config.to_dict().get("per_layer_config")}


def _describe(model_type: str, values: dict[str, Any], is_section: bool) -> dict[str, Any]:
    """Build the config of `model_type`, or with `is_section` its text config, from `values`."""
    from transformers import AutoConfig

    def build(keys: dict[str, Any]) -> Any:
        if is_section:
            return AutoConfig.for_model(model_type, text_config=keys).get_text_config()
        return AutoConfig.for_model(model_type, **keys)

    default = build({key: values[key] for key in values.keys() & {"model_type"}})
    own = _attributes(default)
    fixed = {"layer_types", "layers_block_type"} - own.keys()
    for name in _PROPERTIES:
        member = getattr(type(default), default.attribute_map.get(name, name), None)
        if isinstance(member, property) and not member.fset:
            fixed.add(name)
    given = {key: value for key, value in values.items() if key not in fixed}
    sizes = {
        each.name: _Default(each.default)
        for each in dataclasses.fields(default)
        if type(each.default) is int and each.default == own.get(each.name)
    }
    filled = _attributes(build(sizes | given))
    return {
        "model_type": type(default).model_type,
        "filled": filled,
        "synonyms": default.attribute_map,
        "defaults": [key for key in sizes if isinstance(filled.get(key), _Default)],
        "own": [*own.keys() - fixed, *given.keys() - filled.keys()],  # It drops some after use.
    }


def _out_of_time(*_: object) -> NoReturn:
    raise TimeoutError("a number is far too large")


def _number(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


def _suspects(error: Exception, values: dict[str, Any]) -> list[str]:
    """Return the keys that the failing lines name, or whose value their functions worked on."""
    *callers, last = traceback.walk_tb(error.__traceback__)
    text, held = str(error), []
    for frame, number in [last, *(c for c in callers if "/models/" in c[0].f_code.co_filename)]:
        text += " " + linecache.getline(frame.f_code.co_filename, number)
        held += [each for each in frame.f_locals.values() if _is_distinctive(each)]
    words = set(re.findall(r"\w+", text))
    return [key for key, value in values.items() if key in words or value in held]


def _is_distinctive(value: object) -> bool:
    return type(value) in (str, list) or (type(value) is int and value > 10**6)


def _answer(request: str) -> str:
    values: dict[str, Any] = {}
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
        model_type, values, is_section = json.loads(request, parse_float=_number)
        answer = _describe(model_type, values, is_section)
        return json.dumps(answer, default=lambda section: getattr(section, "__dict__", None))
    except Exception as error:  # A config class may raise anything.
        problem = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        return json.dumps({"error": problem, "keys": _suspects(error, values)})
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _serve() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.modules["torch"] = sys.modules["timm"] = None  # type: ignore[assignment]
    import huggingface_hub.dataclasses
    import psutil

    # These checks refuse released configs over keys that have no bearing on the cache.
    vars(huggingface_hub.dataclasses)["strict"] = lambda cls=None, **_: cls or (lambda cls: cls)
    _describe("llama", {}, False)  # The slow imports come before the limits.
    limit, hard = psutil.Process().memory_info().vms + _SPARE_BYTES, resource.RLIM_INFINITY
    if resource.getrlimit(resource.RLIMIT_AS)[0] == hard:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    signal.signal(signal.SIGVTALRM, _out_of_time)
    for request in sys.stdin:
        print(_answer(request), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
