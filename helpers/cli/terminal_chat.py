"""A chat in the terminal."""

import json
import re
import sys
import time
from contextlib import suppress
from typing import Any

from helpers.chat import Chat
from helpers.errors import UsageError

HELP = "Ctrl-C stops a reply. /undo takes back the last turn, /retry answers it again, and /quit or Ctrl-D leaves."
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would run these as commands.


def converse(chat: Chat, **options: Any) -> None:
    """Read messages until the input ends. `options` are those of `chat.stream`."""
    with suppress(ImportError):
        import readline  # noqa: F401  Gives `input` editing and history, where the platform has it.

    print(HELP)
    while (line := _ask()) not in (None, "/quit"):
        if line in ("/undo", "/retry"):
            taken_back = _undo(chat)
            print(f"[{'took back the last turn' if taken_back else 'there is no turn to take back'}]")
            line = taken_back if line == "/retry" else ""
        if line:
            _reply(chat, line, options)


def _ask() -> str | None:
    try:
        return input("\nyou> ").strip()
    except EOFError:
        return None
    except KeyboardInterrupt:  # Ctrl-C is often meant for a reply that has just ended, so it doesn't end the chat.
        print("\n[/quit or Ctrl-D leaves]")
        return ""


def _undo(chat: Chat) -> str:
    """Remove the last turn, and return what the user said in it."""
    while chat.messages and chat.messages[-1]["role"] != "system":
        if (message := chat.messages.pop())["role"] == "user":
            return message["content"]
    return ""


def _reply(chat: Chat, text: str, options: dict[str, Any]) -> None:
    start = time.perf_counter()
    first_piece_at = None
    try:
        pieces = chat.stream(text, **options)
        label = ""
        for piece in pieces:
            first_piece_at = first_piece_at or time.perf_counter()
            label = _show("thinking> ", piece.reasoning, label)
            label = _show("bot> ", piece, label)
            for call in piece.tool_calls:
                label = _show("call> ", json.dumps(call, ensure_ascii=False), label)
    except KeyboardInterrupt:
        print("\n[stopped]")
    except UsageError as error:
        print(f"[not sent: {error}]", file=sys.stderr)
    else:
        end = time.perf_counter()
        first_piece_at = first_piece_at or end
        print(f"\n[{_report(chat, first_piece_at - start, end - first_piece_at)}]")


def _show(label: str, text: str, last_label: str) -> str:
    """Print a piece of the reply, under a new label if it is of a new kind. Return the label now in force."""
    if not text:
        return last_label
    if label != last_label:
        print(f"\n\n{label}" if last_label else label, end="")
    print(CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text), end="", flush=True)
    return label


def _report(chat: Chat, first_token_seconds: float, decode_seconds: float) -> str:
    reply = chat.last
    assert reply is not None
    parts = [
        f"{reply.cached_tokens} of {reply.prompt_tokens} prompt tokens reused",
        f"first token in {first_token_seconds:.2f} s",
    ]
    if len(reply.token_ids) > 1 and decode_seconds:
        parts.append(f"{(len(reply.token_ids) - 1) / decode_seconds:.1f} tok/s")
    if reply.finish_reason == "length":
        parts.append("cut off at the limit")
    return ", ".join(parts)
