"""How each family writes a tool call. A reader gets the text between a call's tags, and the request's tools.

It returns the calls and any text after them, or raises ValueError if the text is malformed.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from helpers.text import call_layouts
from helpers.text.call_layouts import CallLayout
from helpers.text.tools import function_of

Tools = list[dict[str, Any]]
Calls = list[dict[str, Any]]

XML_FUNCTION = re.compile(r"\s*<function=[^>\n]+>(?:\s*<parameter=[^>\n]+>(?>.*?</parameter>))*\s*</function>\s*", re.S)
XML_FIELD = {
    "open_pattern": r"<function=(?P<name>[^>\n]+)>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}
GEMMA_STRING_OR_KEY = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*+([^{}\[\],:"<]+):', re.S)


class CallSyntax(NamedTuple):
    open: str
    close: str | None
    """None if a call runs to the next call, or to the end of the reply."""
    read: Callable[[str, Tools], tuple[Calls, str]]
    end_token: str = ""
    """The special token with which the model stops to wait for a result, if it has one."""
    inner_tokens: tuple[str, ...] = ()
    """The special tokens that `read` needs to see."""
    may_be_bare: bool = False
    """Whether a reply that starts with "{" may be a call, without `open`."""
    layout: CallLayout | None = None
    """One way to write calls that `read` can read, to which a grammar can hold the model."""


def as_call(value: Any) -> dict[str, Any]:
    """Check one call that a model wrote as data."""
    if not isinstance(value, dict):
        raise ValueError("a call is an object")
    name = value.get("name")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    is_complete = value.keys() <= {"name", "arguments", "parameters", "id", "type"}
    if not (name and isinstance(name, str) and isinstance(arguments, dict) and is_complete):
        raise ValueError("a call has a name and an object of arguments, and nothing else that would be lost")
    call = {"name": name, "arguments": arguments}
    json.dumps(call, ensure_ascii=False, allow_nan=False).encode()  # NaN and half of a surrogate pair are not JSON.
    return call


def read_qwen(body: str, tools: Tools) -> tuple[Calls, str]:
    """{"name": "f", "arguments": {"a": 1}}, or <function=f><parameter=a>1</parameter></function>"""
    if XML_FUNCTION.fullmatch(body):  # XML doesn't quote strings, so transformers takes the types from the tool.
        return read_field(XML_FIELD, body, tools)
    return [as_call(json.loads(body))], ""


def read_llama(body: str, tools: Tools) -> tuple[Calls, str]:
    """{"name": "f", "parameters": {"a": 1}}, with ";" between calls. An answer can be JSON too, so f must be a tool."""
    names = {function_of(tool)["name"] for tool in tools}
    calls: Calls = []
    while not calls or body.lstrip("; \n").startswith("{"):
        value, body = _leading_json(body.lstrip("; \n"))
        calls.append(as_call(value))
        if value["name"] not in names:
            raise ValueError("no tool has this name")
    return calls, body


def read_mistral(body: str, tools: Tools) -> tuple[Calls, str]:
    """[{"name": "f", "arguments": {"a": 1}}], or f[ARGS]{"a": 1}, with or without [CALL_ID] and an id after f"""
    if head := re.match(r"\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", body):
        arguments, rest = _leading_json(body[head.end() :])
        return [as_call({"name": head[1], "arguments": arguments})], rest
    values, rest = _leading_json(body)
    if not (isinstance(values, list) and values):
        raise ValueError("the calls are a list")
    return [as_call(value) for value in values], rest


def read_gemma(body: str, tools: Tools) -> tuple[Calls, str]:
    """call:f{a:1,b:<|"|>text<|"|>}, which is JSON with bare keys, and with strings that need no escapes"""

    def in_json(match: re.Match[str]) -> str:
        return json.dumps(match[1]) if match[2] is None else json.dumps(match[2]) + ":"

    if not (call := re.fullmatch(r"\s*call:([^\s{]+)(\{.*)", body, re.S)):
        raise ValueError("a call starts with its name")
    with suppress(ValueError):  # A grammar holds the arguments to real JSON.
        return [as_call({"name": call[1], "arguments": call[2]})], ""
    return [as_call({"name": call[1], "arguments": GEMMA_STRING_OR_KEY.sub(in_json, call[2])})], ""


def read_field(field: dict[str, Any], text: str, tools: Tools) -> tuple[Calls, str]:
    """Read calls with transformers' parser, as a field of a `response_template` describes them."""
    template = {"start_anchor": "unused", "fields": {"calls": {**field, "repeats": False}}}
    try:
        parsed = parse_response(text, template, prefix="", tools=list(tools))["calls"]
    except (KeyError, TypeError) as error:
        raise ValueError("the text does not fit the field") from error
    values = parsed if isinstance(parsed, list) else [parsed]
    return [as_call(function_of(value) if isinstance(value, dict) else value) for value in values], ""


def _leading_json(text: str) -> tuple[Any, str]:
    text = text.lstrip()
    value, end = json.JSONDecoder().raw_decode(text)
    return value, text[end:]


QWEN = CallSyntax("<tool_call>", "</tool_call>", read_qwen, layout=call_layouts.QWEN)
LLAMA = CallSyntax("<|python_tag|>", None, read_llama, "<|eom_id|>", may_be_bare=True, layout=call_layouts.LLAMA)
MISTRAL = CallSyntax("[TOOL_CALLS]", None, read_mistral, "", ("[ARGS]", "[CALL_ID]"), layout=call_layouts.MISTRAL)
MISTRAL_LIST = MISTRAL._replace(layout=call_layouts.MISTRAL_LIST)
GEMMA = CallSyntax(
    "<|tool_call>", "<tool_call|>", read_gemma, "<|tool_response>", ('<|"|>',), layout=call_layouts.GEMMA
)
