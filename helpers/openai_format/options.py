"""From the fields of an OpenAI request to the options of `engine.add`."""

from collections.abc import Mapping
from typing import Any

from helpers.errors import UsageError, require_count
from helpers.options import CONSTRAINTS, SAMPLING_OPTIONS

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
