"""Reads conversations in the layouts of OpenAI and ShareGPT, or from a prompt and a response."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardmill.arrow.types import is_text
from shardmill.errors import quote

Message = dict[str, Any]

ASSISTANT = "assistant"
ROLES_OF_COLUMNS = ("system", "user", ASSISTANT)

_SHAREGPT_ROLES = {
    **{role: role for role in (*ROLES_OF_COLUMNS, "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), ASSISTANT),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_NAMES_OF_REASONING = ("reasoning_content", "thinking", "reasoning")
_LAYOUT = "Give a list of {role, content}, or of {from, value}"


class BadConversation(Exception):
    """Says what is wrong, to follow the value. A second line is advice."""


def values_of(column: pa.Array) -> list[Any]:
    """A struct has every key that any row has, so a null there stands for an absent one."""
    values = column.to_pylist()
    return values if is_text(column.type) else list(map(_without_nulls, values))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def conversation_of(values: Sequence[Any]) -> list[Message]:
    """Takes a row's list of messages, or its prompt and response, after any system prompt."""
    if len(values) == 1:
        messages = _messages(parsed(values[0], "is not a conversation"))
    else:
        messages, roles = [], ROLES_OF_COLUMNS[-len(values) :]
        last = _messages(values[-1]) if isinstance(values[-1], list) else []
        if len(values) == 2 and last and not is_assistant(last[0]):
            roles = ROLES_OF_COLUMNS[:2]
        for role, value in zip(roles, values, strict=True):
            if isinstance(value, list):
                messages += _messages(value)
            elif role == "user" and value is None:
                raise BadConversation("has no prompt")
            elif value or (value is not None and role != "system"):
                messages.append({"role": role, "content": value})
    if not messages:
        raise BadConversation("has no messages")
    return messages


def is_assistant(message: Message) -> bool:
    return _SHAREGPT_ROLES.get(message["role"].lower()) == ASSISTANT


def parsed(value: Any, problem: str) -> Any:
    """Text is JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadConversation(f"{problem}\nGive a list, or its text in JSON") from None


def _messages(value: Any) -> list[Message]:
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise BadConversation(f"is not a conversation\n{_LAYOUT}")
    return list(map(_message, value))


def _message(given: Message) -> Message:
    """As `transformers` passes it to a template."""
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        speaker = message.pop("from")
        if (role := _SHAREGPT_ROLES.get(str(speaker).lower())) is None:
            raise BadConversation(f"has a turn from {quote(speaker)}\nUse human, gpt or system")
        message = {"role": role, "content": message.pop("value", None), **message}
        if message["content"] is None:
            raise BadConversation(f"has a turn with no value\n{_LAYOUT}")
        if speaker == "function_call":
            calls = parsed(message["content"], "has a function call that is not JSON")
            own = calls if isinstance(calls, list) else [calls]
            message["content"] = ""
            message["tool_calls"] = [{"type": "function", "function": call} for call in own]
    if not isinstance(message.get("role"), str):
        raise BadConversation(f"has a message with no role\n{_LAYOUT}")
    if not message.keys() & {"content", "tool_calls", *_NAMES_OF_REASONING}:
        raise BadConversation(f"has a message with no content\n{_LAYOUT}")
    if "tool_calls" in message:
        message["tool_calls"] = parsed(message["tool_calls"], "has tool calls that are not JSON")
    for name in (name for name in _NAMES_OF_REASONING if name in message):
        return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message
