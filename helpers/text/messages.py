"""Conversations, as lists of {"role", "content"} messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from helpers.errors import UsageError

Message = Mapping[str, Any]
Prompt = str | Sequence[Message]

ROLES = ("system", "user", "assistant", "tool")


def check_text(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{what} holds half of a surrogate pair at character {error.start}; read its source again as UTF-8."
        ) from None


def check_messages(messages: object) -> None:
    """Refuse malformed messages, which a template would silently render as nonsense."""
    if not isinstance(messages, list | tuple):
        raise UsageError(
            f"a prompt can't be a {type(messages).__name__}; pass a string, or a list of messages "
            "such as [{'role': 'user', 'content': 'Hi'}]."
        )
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise UsageError(f"message {index} is {message!r:.60}; write it as {{'role': 'user', 'content': 'Hi'}}.")
        if message["role"] not in ROLES:
            raise UsageError(f"message {index} has the role {message['role']!r}; use one of {', '.join(ROLES)}.")
        if not isinstance(message["content"], str):
            raise UsageError(f"the content of message {index} is a {type(message['content']).__name__}; pass a string.")
        check_text(message["content"], f"message {index}")


def split_turns(messages: Sequence[Message]) -> tuple[list[Message], list[list[Message]]]:
    """Return the opening system messages, and the turns: each is a user's message and the messages that answer it."""
    system: list[Message] = []
    turns: list[list[Message]] = []
    for message in messages:
        if message["role"] == "system" and not turns:
            system.append(message)
        elif message["role"] == "user" or not turns:
            turns.append([message])
        else:
            turns[-1].append(message)
    return system, turns
