"""A released model's chat template, which `transformers` renders."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from os.path import commonprefix
from string import ascii_letters
from typing import Any

from workers.errors import InputError
from workers.spec.base import Spec

Message = Mapping[str, Any]
Span = tuple[int, int]

# Some templates print today's date. They get a fixed one, or a job's id would change every day.
DAY = date(2025, 1, 1)
_DAY_CODES = {f"%{code}": DAY.strftime(f"%{code}") for code in ascii_letters if code != "s"}
_FIXED_DAY = (
    "{% macro strftime_now(format) %}{% set day = namespace(text=format.replace('%-d', '1')) %}"
    "{% for code, text in day_codes.items() %}{% set day.text = day.text.replace(code, text) %}"
    "{% endfor %}{{ day.text }}{% endmacro %}\n"
)
_GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = {"role": "assistant", "content": "\ue000"}  # a character that no template writes


def _shared_start(*texts: str) -> int:
    return len(commonprefix(texts))  # noqa: RUF071


class ChatTemplate(Spec):
    templates: tuple[tuple[str, str], ...]
    """The Jinja source by its name: `default`, and for some models `tool_use`."""
    special_tokens: tuple[tuple[str, str], ...]
    """The variables that name special tokens, such as `bos_token`, with their texts."""

    def source(self, tools: object = None) -> str:
        by_name = dict(self.templates)
        return by_name["tool_use" if tools and "tool_use" in by_name else "default"]

    def _rendered(self, messages: Sequence[Message], **options: Any) -> Any:
        from transformers.utils.chat_template_utils import render_jinja_template

        source = _FIXED_DAY + self.source(options.get("tools"))
        options = {**dict(self.special_tokens), "day_codes": _DAY_CODES, **options}
        try:
            return render_jinja_template(
                [list(map(dict, messages))], chat_template=source, **options
            )
        except Exception as error:  # A template can raise anything.
            raise InputError(
                f"the model's chat template refuses this conversation ({error!s:.200}); "
                "change it to suit the template, or leave it out"
            ) from None

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """Return the text that the model reads. `options` are those of `apply_chat_template`."""
        return str(self._rendered(messages, **options)[0][0])

    def answers(
        self, messages: Sequence[Message], special: Collection[str], **options: Any
    ) -> list[Span]:
        """Return the characters that the assistant wrote, with the token that ends each turn.

        A template may mark them. Otherwise, they are those that change when a turn is replaced.
        `special` has the texts of the special tokens.
        """
        if _GENERATION_MARK.search(self.source(options.get("tools"))):
            return list(
                self._rendered(messages, return_assistant_tokens_mask=True, **options)[1][0]
            )
        text, spans = self.render(messages, **options), []
        markers = "|".join(map(re.escape, special)) or "(?!)"
        roles = [*(message["role"] for message in messages), "user"]
        for turn in (index for index, role in enumerate(roles) if role == "assistant"):
            # Many templates refuse a tool's result without its call, so those are replaced too.
            later = roles.index("user", turn)
            other = self.render([*messages[:turn], _STAND_IN, *messages[later:]], **options)
            start = _shared_start(text, other)
            if later == turn + 1:
                end = len(text) - _shared_start(text[start:][::-1], other[::-1])
                closing = re.compile(rf"\s*({markers})").match(text, end)
                spans.append((start, closing.end() if closing else end))
                continue
            alone = self.render(messages[: turn + 1], **options).rstrip()
            last = "".join(re.findall(markers, alone)[-1:])
            if text.startswith(alone):
                spans.append((start, len(alone)))
            elif last and last in text[start:]:  # It writes a turn differently once others follow.
                spans.append((start, text.index(last, start) + len(last)))
            else:
                raise InputError(
                    "score: the model's chat template does not show where the assistant's turn "
                    "ends; write `score: all`"
                )
        return spans
