"""Tools in plain words, for a template that leaves tools out. Only a grammar makes such a model's calls valid."""

import json
from collections.abc import Sequence
from typing import Any

from helpers.text.call_syntax import Tools
from helpers.text.messages import SYSTEM_ROLES, Message
from helpers.text.tools import function_of

INSTRUCTIONS = """You can call these functions:
{}
Reply with a call in JSON: {{"name": the function's name, "parameters": its arguments}}"""


def describe_tools(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Add the tools to the system message, and write earlier calls as the text with which the model made them."""
    description = INSTRUCTIONS.format("\n".join(_as_json(function_of(tool)) for tool in tools))
    written = [_with_calls_as_text(message) for message in messages]
    if written and written[0]["role"] in SYSTEM_ROLES:
        return [{**written[0], "content": f"{written[0]['content']}\n\n{description}"}, *written[1:]]
    return [{"role": "system", "content": description}, *written]


def _with_calls_as_text(message: Message) -> Message:
    functions = map(function_of, message.get("tool_calls", []))
    calls = [_as_json({"name": function["name"], "parameters": function["arguments"]}) for function in functions]
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": message.get("content", "") + "; ".join(calls)} if calls else message


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
