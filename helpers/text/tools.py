"""Tools, tool calls and a template's arguments: checked, and copied in the shapes that templates read."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from helpers.errors import UsageError
from helpers.text.data import plain_data

RESERVED = {"messages", "conversations", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
"""Names that transformers would take as its own options, or that would replace the conversation."""


def standard_tools(tools: object) -> list[dict[str, Any]]:
    if not isinstance(tools, list | tuple):
        raise UsageError(f"tools is {tools!r:.60}; pass a list of functions or JSON schemas.")
    schemas = plain_data([_schema(tool) if inspect.isroutine(tool) else tool for tool in tools], "tools")
    for index, schema in enumerate(schemas):
        if not _has_name(schema):
            raise UsageError(
                f"tool {index} is {schema!r:.60}; pass a function, or "
                "{'type': 'function', 'function': {'name': ..., 'description': ..., 'parameters': ...}}."
            )
    return schemas


def standard_template_args(template_args: object) -> dict[str, Any]:
    if not isinstance(template_args, Mapping):
        raise UsageError(f"template_args is {template_args!r:.60}; pass a dict, such as {{'enable_thinking': False}}.")
    if reserved := RESERVED & template_args.keys():
        raise UsageError(
            f"template_args can't set {min(reserved)}, which is transformers' own argument; "
            "pass only the template's variables, such as enable_thinking."
        )
    return plain_data(dict(template_args), "template_args")


def standard_calls(calls: object, first_number: int) -> list[dict[str, Any]]:
    """Return calls in OpenAI's shape, with each one's arguments as a dict.

    A call in the shape of `Completion.tool_calls` gets a numbered id. Mistral's templates want 9 letters and digits.
    """
    if not isinstance(calls, list | tuple):
        raise UsageError(f"tool_calls is {calls!r:.60}; pass a list of calls.")
    standard = []
    for number, call in enumerate(plain_data(calls, "tool_calls"), first_number):
        if not _has_name(call):
            raise UsageError(f"a tool call is {call!r:.60}; write it as {{'name': 'add', 'arguments': {{'a': 1}}}}.")
        if "function" not in call:
            call = {"id": call.pop("id", None) or f"call{number:05}", "type": "function", "function": call}
        call["function"]["arguments"] = _arguments(call["function"])
        standard.append(call)
    return standard


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool or of a call that holds its name. OpenAI's shape nests it."""
    return tool.get("function", tool)


def _has_name(tool: object) -> bool:
    function = function_of(tool) if isinstance(tool, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _schema(function: Any) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # transformers' errors for a docstring and for a type hint share no narrower class.
        raise UsageError(
            f"The tool {function.__name__} can't be described ({error}); give it type hints, "
            "and a docstring whose Args: section describes each argument."
        ) from None


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI's API sends JSON text, which most templates would quote a second time.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise UsageError(f"{function['name']} is called with {arguments!r:.60}; pass a dict, or a JSON object's text.")
    return plain_data(arguments, "tool_calls")
