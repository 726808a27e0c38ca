"""Reads conversations as OpenAI's API and ShareGPT write them, and tokenizes them.

A split of conversations is their tokens, one after another. Beside it, `SPLIT_ends` has the end of
each. For each held-out token, `SPLIT_scored` says whether it counts, and `SPLIT_bytes` how many
bytes of text it stands for.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, Self, cast

import numpy as np

from workers.data.arrays import Draft
from workers.data.chat import ChatTemplate, Message, Span
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.tables import Rows
from workers.data.tokenizer import TrainedTokenizer, token_dtype
from workers.errors import InputError, located, suggest

FIELDS = ("messages", "conversations", "conversation")
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
    "human": "user",
}
EXAMPLE = '{"role": "user", "content": "Hello"}'


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def unfilled(rows: Rows) -> Rows:
    """Drop the nulls with which Arrow gives all nested records of a column the same keys."""
    return ((place, {key: _without_nulls(row[key]) for key in row}) for place, row in rows)


def _parsed(value: Any) -> Any:
    """Return what a string of JSON stands for, or else the value itself."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and bool({"role", "from"} & value.keys())


def is_conversation(field: str, value: object, row: Mapping[str, Any]) -> bool:
    """Return whether a row's value is meant as one. It may still be malformed."""
    if field.strip().lower() in FIELDS and not isinstance(value, str):
        return value is not None or len(row) == 1 or any(row.values())
    if field.strip().lower() in FIELDS:
        value = _parsed(value)
    return isinstance(value, list) and any(isinstance(each, Mapping) for each in value)


def _text(content: object) -> str:
    """Join a message's parts with line breaks, as vLLM and llama.cpp do."""
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if isinstance(content, Mapping):
        if (kind := content.get("type")) and not content.keys() & {"text", "refusal"}:
            raise InputError(f"it has a part of type {kind!r:.40}, which is no text; take it out")
        content = content.get("text", content.get("refusal", content))
    if not isinstance(content, str):
        raise InputError(f"its content is {content!r:.40}; give a text, or a list of text parts")
    return content


def _tool_call(call: Any) -> dict[str, Any]:
    """The API writes the arguments as a string of JSON, but templates expect an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f'the tool call {call!r:.60} needs a "name" and "arguments"; add them')
    function = function | {"arguments": _parsed(function.get("arguments", {}))}
    return {**(call if "function" in call else {}), "type": "function", "function": function}


def _tools(given: object) -> list[Any] | None:
    tools = _parsed(given)
    if not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        raise InputError(f"its tools are {given!r:.40}; give a list of JSON schemas")
    return [x if "function" in x else {"type": "function", "function": x} for x in tools] or None


def _message(given: Any, template: str) -> Message:
    if not is_message(given) or not given.keys() & {
        "content",
        "value",
        "tool_calls",
        "function_call",
        "refusal",
    }:
        raise InputError(f"found {given!r:.60}; write it as {EXAMPLE}")
    own = {key: value for key, value in given.items() if value is not None}
    name = str(own.pop("role", own.pop("from", ""))).strip().lower()
    if not (role := ROLES.get(name, name if f"'{name}'" in template.replace('"', "'") else "")):
        raise InputError(
            f'unknown role "{name:.40}"; {suggest(name, dict.fromkeys(ROLES.values()))}'
        )
    content = own.pop("content", own.pop("value", own.pop("refusal", "")))
    calls = own.pop("tool_calls", own.pop("function_call", []))
    if name == "function_call":
        calls, content = content, ""
    if calls := _parsed(calls):
        own["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    if role == "developer" and role not in template:
        role = "system"
    return own | {"role": role, "content": _text(content)}


class Conversation(str):
    """A conversation as the model's template writes it, which is split and compared as any text."""

    __slots__ = ("chat", "messages", "tokenizer", "tools")
    chat: ChatTemplate
    messages: list[Message]
    tokenizer: ModelTokenizer
    tools: object

    def __new__(cls, given: Any, row: Mapping[str, Any], tokenizer: ModelTokenizer | None) -> Self:
        if not (isinstance(given := _parsed(given), list) and given):
            raise InputError(f"its messages are {given!r:.40}; give a list, such as [{EXAMPLE}]")
        if not (tokenizer and tokenizer.chat):
            raise InputError(
                "this is a conversation, but the model has no chat template; name a released "
                "model that has one (often called Instruct or Chat), put a chat_template.jinja in "
                'its folder, or write each conversation out as a "text"'
            )
        tools = _tools(row.get("tools") or row.get("functions") or [])
        messages, template = [], tokenizer.chat.source(tools)
        for number, each in enumerate(given, 1):
            with located(f"message {number}"):
                messages.append(_message(each, template))
        if row.get("system") and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": _text(row["system"])})
        self = super().__new__(cls, tokenizer.chat.render(messages, tools=tools))
        self.chat, self.tokenizer, self.messages, self.tools = (
            tokenizer.chat,
            tokenizer,
            messages,
            tools,
        )
        return self

    def answers(self) -> list[Span]:
        return self.chat.answers(
            self.messages, self.tokenizer.plain.special.values(), tools=self.tools
        )

    def omissions(self) -> Iterator[str]:
        """Yield what the template has silently left out. It may drop the assistant's reasoning."""
        for message in self.messages:
            word = max(re.findall(r"[^\W_]+", message["content"]), key=len, default="")
            if message["role"] != "assistant" and word not in self:
                yield f'messages of the role "{message["role"]}"'
            if "tool_calls" in message and "tool_calls" not in self.chat.source(self.tools):
                yield "tool calls"


def write(
    draft: Draft, split: str, texts: Iterable[str], limit: float, assistant_only: bool
) -> tuple[int, list[str]]:
    """Write a split's arrays. Return the bytes of its text, and warnings."""
    end, text_bytes, omitted = 0, 0, set[str]()
    for text in (each for each in texts if isinstance(each, Conversation)):
        tokenizer = cast(TrainedTokenizer, text.tokenizer.plain)
        tokens, offsets = tokenizer.encode_with_offsets(text)
        draft.append(split, tokens, token_dtype(tokenizer))
        draft.append(f"{split}_ends", [end := end + len(tokens)], np.int64)
        text_bytes += len(text.encode())
        omitted.update(text.omissions())
        if split != "train":
            scored = np.full(len(tokens), not assistant_only)
            for first, last in text.answers() if assistant_only else ():
                scored |= (offsets[:, 0] < last) & (offsets[:, 1] > first)
            sizes = [len(text[a:b].encode()) for a, b in pairwise([0, *offsets[:, 1]])]
            is_text = ~np.isin(tokens, list(tokenizer.special))
            draft.append(f"{split}_scored", scored, np.bool_)
            draft.append(f"{split}_bytes", sizes * is_text, np.int32)
        if end >= limit:
            break
    return text_bytes, [f"the model's chat template leaves out {each}" for each in sorted(omitted)]
