"""Parses YAML, and so JSON, without guessing types.

Every scalar stays text until a spec gives its type, so `1e-4` can be a number and `no` a name,
and quotes change nothing but a null. A repeated key is refused, and so is a document that is too
large once its aliases are expanded.
"""

import yaml

from workers.errors import InputError

MAX_VALUES = 100_000  # with aliases expanded
MAX_DEPTH = 32
NULLS = {"", "~", "null", "Null", "NULL"}


class _Loader(yaml.BaseLoader):
    """Also reads the two things in JSON that PyYAML does not."""

    def scan_to_next_token(self) -> None:
        """Allow tabs within brackets."""
        super().scan_to_next_token()
        while self.flow_level and self.peek() == "\t":
            self.forward()
            super().scan_to_next_token()

    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        """Join the two escapes that stand for a character such as an emoji."""
        token: yaml.ScalarToken = super().scan_flow_scalar(style)
        units = token.value.encode("utf-16", "surrogatepass")
        token.value = units.decode("utf-16", "surrogatepass")
        return token


class _Builder:
    def __init__(self) -> None:
        self.values = 0

    def build(self, node: yaml.Node, depth: int = 0) -> object:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise _too_large()
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        own: dict[str, object] = {}
        for key, value in node.value:
            line = f"line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{line}: a key must be plain text")
            if key.value in own:
                raise InputError(f"{line}: {key.value}: this key is repeated; keep one of them")
            own[key.value] = self.build(value, depth + 1)
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise InputError(
                    f"line {node.start_mark.line + 1}: <<: only mappings can be merged"
                )
            own = other | own
        return own


def _too_large() -> InputError:
    return InputError(
        f"with its aliases expanded it has over {MAX_VALUES:,} values or {MAX_DEPTH} levels; "
        "split it into smaller suites"
    )


def parse_yaml(text: bytes | str) -> object:
    try:
        root = yaml.compose(text, _Loader)
    except RecursionError:
        raise _too_large() from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        way_out = "check the indentation, quotes and brackets"
        if "'\\t'" in (error.problem or ""):
            way_out = "use spaces, not tabs"
        elif mark and "\xa0" in (mark.buffer or ""):
            way_out = "the file has no-break spaces, as pasted text often does; use plain ones"
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        raise InputError(f"{place}not valid YAML ({problem}); {way_out}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"position {error.position}: {error.reason}; save it as UTF-8") from None
    return root and _Builder().build(root)
