"""Conversations, as lists of {"role", "content"} messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from helpers.errors import UsageError, blaming
from helpers.text.data import check_depth
from helpers.text.tools import standard_calls

Message = Mapping[str, Any]
Prompt = str | Sequence[Message]

SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def check_text(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{what} holds half of a surrogate pair at character {error.start}; read its source again as UTF-8."
        ) from None


def check_messages(messages: object) -> None:
    """Refuse malformed messages, which a template would silently render as nonsense."""
    standard_messages(messages)


def standard_messages(messages: object, reasoning_key: str = REASONING_KEYS[0]) -> list[dict[str, Any]]:
    """Check messages in any of the usual shapes, and copy them in the one shape that templates read.

    Content is a string or is absent, and no value is None. A result with no id answers the next unanswered call.
    """
    if not isinstance(messages, list | tuple):
        raise UsageError(
            f"a prompt can't be a {type(messages).__name__}; pass a string, or a list of messages "
            "such as [{'role': 'user', 'content': 'Hi'}]. Token ids must be one flat list."
        )
    check_depth(messages, "a message")
    standard = [_standard(message, f"message {index}", reasoning_key) for index, message in enumerate(messages)]
    num_calls = 0
    unanswered: list[str] = []
    for index, message in enumerate(standard):
        if "tool_calls" in message:
            with blaming(f"message {index}"):
                message["tool_calls"] = standard_calls(message["tool_calls"], num_calls)
            num_calls += len(message["tool_calls"])
        if message["role"] != "tool":
            unanswered = [call["id"] for call in message.get("tool_calls", []) if "id" in call]
        elif unanswered and message.setdefault("tool_call_id", unanswered[0]) in unanswered:
            unanswered.remove(message["tool_call_id"])
    return standard


def _standard(given: object, name: str, reasoning_key: str) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    calls = message.pop("tool_calls", [])
    reasonings = [message.pop(key) for key in REASONING_KEYS if key in message]
    may_lack_content = message.get("role") == "assistant" and (calls or reasonings)
    if not isinstance(given, Mapping) or "role" not in message or not ("content" in given or may_lack_content):
        raise UsageError(f"{name} is {given!r:.60}; write it as {{'role': 'user', 'content': 'Hi'}}.")
    if message["role"] not in ROLES:
        raise UsageError(f"{name} has the role {message['role']!r:.60}; use one of {', '.join(ROLES)}.")
    if "content" in message or not may_lack_content:
        message["content"] = _as_text(message.get("content"), f"the content of {name}")
    if reasonings:
        message[reasoning_key] = _as_text(reasonings[0], f"the reasoning of {name}")
    if calls:
        message["tool_calls"] = calls
    return message


def _as_text(content: object, what: str) -> str:
    if isinstance(content, list | tuple):
        content = "".join(_text_of_part(part, what) for part in content)
    if not isinstance(content, str):
        raise UsageError(f"{what} is a {type(content).__name__}; pass a string. json.dumps makes one from data.")
    check_text(content, what)
    return content


def _text_of_part(part: Any, what: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if kind != "text" or not isinstance(part.get("text"), str):
        raise UsageError(
            f"{what} has a part of type {kind!r:.60} with no text; "
            "pass a string, or {'type': 'text', 'text': ...} parts."
        )
    return part["text"]


def split_turns(messages: Sequence[Message]) -> tuple[list[Message], list[list[Message]]]:
    """Return the opening system messages, and the turns: each is a user's message and the messages that answer it."""
    system: list[Message] = []
    turns: list[list[Message]] = []
    for message in messages:
        if message["role"] in SYSTEM_ROLES and not turns:
            system.append(message)
        elif message["role"] == "user" or not turns:
            turns.append([message])
        else:
            turns[-1].append(message)
    return system, turns
