"""What /openapi.json says of the two bodies. It only describes them: the library checks each value, as in any call."""

from typing import Any

from helpers.serve.limits import MAX_MESSAGES, MAX_REPLIES, MAX_STOP_CHARACTERS, MAX_STOPS, MAX_TOP_LOGPROBS
from helpers.text.messages import ROLES

Schema = dict[str, Any]


def number(kind: str = "number", **bounds: float) -> Schema:
    return {"type": kind, **bounds}


def array(items: Schema, **bounds: int) -> Schema:
    return {"type": "array", "items": items, **bounds}


def record(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": properties}


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


TEXT, SWITCH, OBJECT = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
PROMPT = either(TEXT | {"minLength": 1}, array(number("integer", minimum=0), minItems=1))
STOP = TEXT | {"minLength": 1, "maxLength": MAX_STOP_CHARACTERS}
COUNT = number("integer", minimum=1)
TOP_LOGPROBS = number("integer", minimum=0, maximum=MAX_TOP_LOGPROBS)
FUNCTION = {"const": "function"}
TOOL = record("type", "function", type=FUNCTION, function=record("name", name=TEXT, parameters=OBJECT, strict=SWITCH))
CALL = record("function", id=TEXT, type=FUNCTION, function=record("name", name=TEXT, arguments=TEXT))
CONTENT = either(TEXT, array(record("type", "text", type={"const": "text"}, text=TEXT)))
MESSAGE = record("role", role={"enum": list(ROLES)}, content=CONTENT, tool_calls=array(CALL), tool_call_id=TEXT)

SHARED_FIELDS: dict[str, Schema] = {
    "model": TEXT,
    "n": COUNT | {"maximum": MAX_REPLIES},
    "stream": SWITCH,
    "stream_options": record(include_usage=SWITCH),
    "temperature": number(minimum=0),
    "top_k": number("integer", minimum=-1),
    "top_p": number(exclusiveMinimum=0, maximum=1),
    "min_p": number(minimum=0, maximum=1),
    "repetition_penalty": number(exclusiveMinimum=0),
    "frequency_penalty": number(minimum=-2, maximum=2),
    "presence_penalty": number(minimum=-2, maximum=2),
    "logit_bias": OBJECT
    | {"propertyNames": {"pattern": "^[0-9]+$"}, "additionalProperties": number(minimum=-100, maximum=100)},
    "seed": number("integer"),
    "stop": either(STOP, array(STOP, maxItems=MAX_STOPS)),
    "ignore_eos": SWITCH,
    "response_format": record(
        "type", type={"enum": ["text", "json_object", "json_schema"]}, json_schema=record("schema", schema=OBJECT)
    ),
    "regex": TEXT,
    "choices": array(TEXT, minItems=1),
}
CHAT_FIELDS: dict[str, Schema] = {
    "messages": array(MESSAGE, minItems=1, maxItems=MAX_MESSAGES),
    "max_completion_tokens": COUNT,
    "max_tokens": COUNT,
    "logprobs": SWITCH,
    "top_logprobs": TOP_LOGPROBS,
    "tools": array(TOOL),
    "tool_choice": either({"enum": ["auto", "none", "required"]}, TOOL),
    "parallel_tool_calls": SWITCH,
    "reasoning_effort": TEXT,
    "chat_template_kwargs": OBJECT,
}
COMPLETION_FIELDS: dict[str, Schema] = {
    "prompt": either(PROMPT, array(PROMPT, minItems=1)),
    "max_tokens": number("integer", minimum=0),
    "logprobs": TOP_LOGPROBS,
    "echo": SWITCH,
}

ERROR = record("error", error=record("message", "type", "param", "code", message=TEXT, type=TEXT))
REFUSAL = {"4XX": {"description": "A refusal", "content": {"application/json": {"schema": ERROR}}}}


def _operation(body: Schema) -> Schema:
    request = {"required": True, "content": {"application/json": {"schema": body}}}
    return {"requestBody": request, "responses": {"200": {"content": {"text/event-stream": {}}}, **REFUSAL}}


CHAT = _operation(record("messages", **CHAT_FIELDS, **SHARED_FIELDS))
COMPLETION = _operation(record("prompt", **COMPLETION_FIELDS, **SHARED_FIELDS))
MODEL = {"responses": REFUSAL}
