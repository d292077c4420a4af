"""From an OpenAI request body to a prompt and the options of `engine.add`."""

from collections.abc import Mapping
from typing import Any

from helpers.errors import UsageError, require_count
from helpers.options import CONSTRAINTS, SAMPLING_OPTIONS

CHAT, COMPLETIONS = "/chat/completions", "/completions"
ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "chat_template_kwargs": "template_args",
}
OPTION_FIELDS = (
    *("max_new_tokens", *SAMPLING_OPTIONS, "stop", "stop_ids", "seed", "logprobs", "tools", "template_args"),
    *(*CONSTRAINTS, *ALIASES, "top_logprobs", "response_format"),
)
"""The fields that `read_options` reads: our names, and then OpenAI's and vLLM's."""
NO_EFFECT = {
    *("user", "metadata", "store", "safety_identifier", "service_tier", "prediction", "stream", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
"""Fields that decide how a reply is billed, logged or delivered, and not what it says."""
DEFAULT_ONLY = {
    "n": 1,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "echo": False,
    "suffix": "",
    "modalities": ["text"],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}
"""Fields that are accepted only with the value that asks for nothing."""


def is_chat(url: object) -> bool:
    """Tell the two endpoints apart, and refuse any other. Azure writes them without /v1."""
    if not (isinstance(url, str) and url.removeprefix("/v1") in (CHAT, COMPLETIONS)):
        raise UsageError(f"url is {url!r:.60}; only /v1{CHAT} and /v1{COMPLETIONS} can be answered.")
    return url.endswith(CHAT)


def read_body(body: object, chat: bool) -> tuple[Any, dict[str, Any]]:
    """Return the prompt and the options. A field that would change the reply is honoured or refused.

    The exception is "model": the caller has chosen the model, and names it in the reply.
    """
    if not isinstance(body, Mapping):
        raise UsageError(f"the body is {body!r:.60}; pass a JSON object.")
    fields = {name: value for name, value in body.items() if value is not None and name not in {"model", *NO_EFFECT}}
    prompt = _take_prompt(fields, chat)
    if fields.get("tool_choice") == "none":
        fields |= {"tools": [], "tool_choice": "auto"}
    if fields.get("tools") == []:
        fields.pop("parallel_tool_calls", None)
    _refuse_strict_tools(fields.get("tools"))
    for name, value in fields.items():
        if name in DEFAULT_ONLY and value != DEFAULT_ONLY[name]:
            raise UsageError(f"{name} is {value!r:.60}, and only {DEFAULT_ONLY[name]!r} is supported; remove it.")
        if name not in DEFAULT_ONLY and name not in OPTION_FIELDS:
            raise UsageError(f"the body's {name} is not supported; remove it.")
    return prompt, read_options(fields)


def _take_prompt(fields: dict[str, Any], chat: bool) -> Any:
    name = "messages" if chat else "prompt"
    if name not in fields:
        raise UsageError(f'the body has no "{name}", which /v1{CHAT if chat else COMPLETIONS} needs; add it.')
    prompt = fields.pop(name)
    if chat and not isinstance(prompt, list):
        raise UsageError(f"messages is {prompt!r:.60}; pass a list of messages.")
    if not chat and isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise UsageError(f"the body has {len(prompt)} prompts; give each one a request of its own.")
        return prompt[0]
    return prompt


def _refuse_strict_tools(tools: Any) -> None:
    for tool in tools if isinstance(tools, list) else []:
        function = tool.get("function") if isinstance(tool, dict) else None
        if isinstance(function, dict) and function.get("strict"):
            raise UsageError('a tool is "strict", but the arguments of a call are not enforced; remove "strict".')


def read_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Give the `OPTION_FIELDS` among `fields` our names. A value of None in the result turns that option off."""
    options: dict[str, Any] = {}
    for field in OPTION_FIELDS:
        if field not in fields or field in ("top_logprobs", "response_format"):
            continue
        name, value = ALIASES.get(field, field), fields[field]
        if name == "max_new_tokens":
            require_count(field, value)
        if options.setdefault(name, value) != value:
            raise UsageError(f"{field} disagrees with another field that sets {name}; keep one of them.")
    if options.get("top_k") in (0, -1):  # How transformers and vLLM turn it off.
        options["top_k"] = None
    if "logprobs" in fields or "top_logprobs" in fields:
        options["logprobs"] = _read_logprobs(fields.get("logprobs"), fields.get("top_logprobs"))
    if "response_format" in fields:
        if clashes := options.keys() & set(CONSTRAINTS):
            raise UsageError(f"response_format and {min(clashes)} are both set; keep one of them.")
        options["schema"] = _read_response_format(fields["response_format"])
    return options


def _read_logprobs(logprobs: Any, top_logprobs: Any) -> Any:
    """A chat request has a switch and a count. A completion request has the count alone, as we do."""
    if top_logprobs is not None:
        require_count("top_logprobs", top_logprobs, minimum=0)
    if logprobs is None or logprobs is True:
        return top_logprobs or 0
    if top_logprobs:
        raise UsageError(f"top_logprobs is set, and logprobs is {logprobs!r:.60}; set logprobs to true.")
    return None if logprobs is False else logprobs


def _read_response_format(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"} if "schema" not in response_format:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise UsageError(
        f'response_format is {response_format!r:.60}; pass {{"type": "json_object"}}, '
        'or {"type": "json_schema", "json_schema": {"schema": ...}}.'
    )
