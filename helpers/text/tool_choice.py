"""Whether a reply may call a tool, and what a grammar must know to hold a reply to valid calls."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from helpers.errors import UsageError
from helpers.text.call_layouts import CallLayout
from helpers.text.call_syntax import Tools
from helpers.text.tools import function_of

NAME = re.compile(r"[\w./:-]+")
"""The names that every family can write without quoting."""
OTHER_SOURCES_OF_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "const", "enum", "minProperties"}


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    """The one tool that a required call must go to."""
    parallel: bool = True


class HeldCalls(NamedTuple):
    """The calls that a grammar allows."""

    layout: CallLayout
    schemas: dict[str, dict[str, Any]]
    """The schema of each tool's arguments, by the tool's name."""
    choice: ToolChoice
    reasoning_tag: str


def read_tool_choice(tool_choice: Any, parallel_tool_calls: Any, tools: Tools) -> ToolChoice:
    """Check the two options, which take OpenAI's values."""
    if not isinstance(parallel_tool_calls, bool | None):
        raise UsageError(f"parallel_tool_calls is {parallel_tool_calls!r:.60}; pass True or False.")
    if tool_choice == "required" and not tools:
        raise UsageError("tool_choice is 'required', and there is no tool to call; pass tools too.")
    if tool_choice in (None, "auto", "none", "required"):
        return ToolChoice(tool_choice or "auto", parallel=parallel_tool_calls is not False)
    is_function = isinstance(tool_choice, Mapping) and tool_choice.get("type") == "function"
    if not (is_function and isinstance(tool_choice.get("function"), Mapping)):
        raise UsageError(
            f"tool_choice is {tool_choice!r:.60}; pass 'auto', 'none', 'required', "
            "or {'type': 'function', 'function': {'name': ...}}."
        )
    name, names = tool_choice["function"].get("name"), [function_of(tool)["name"] for tool in tools]
    if name not in names:
        raise UsageError(f"tool_choice names {name!r:.60}, and the tools are {names!r:.200}; name one of the tools.")
    return ToolChoice("required", name, parallel=False)


def is_strict(tool: dict[str, Any]) -> bool:
    return bool(function_of(tool).get("strict") or tool.get("strict"))


def argument_schemas(tools: Tools, choice: ToolChoice) -> dict[str, dict[str, Any]]:
    """Give the schema of each tool that may be called. With "auto", a tool that is not strict takes any object."""
    schemas = {}
    for tool in tools:
        function = function_of(tool)
        name = function["name"]
        if choice.name not in (None, name):
            continue
        if not NAME.fullmatch(name) or name in schemas:
            raise UsageError(f"a tool's name is {name!r:.60}; give each tool its own name, of letters, digits and _.")
        is_enforced = choice.mode == "required" or is_strict(tool)
        schemas[name] = _arguments_schema(function) if is_enforced else {"type": "object"}
    return schemas


def _arguments_schema(function: dict[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise UsageError(f"the parameters of {function['name']} are {parameters!r:.60}; pass a schema of type object.")
    schema = parameters | {"type": "object"}
    if "properties" in schema and OTHER_SOURCES_OF_KEYS.isdisjoint(schema):
        schema.setdefault("additionalProperties", False)  # A function would fail on an argument that it doesn't list.
    return schema
