"""From an OpenAI request body to prompts and their options. A field that changes a reply is honoured or refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from helpers.errors import UsageError, require_count
from helpers.openai_format.options import OPTION_FIELDS, read_options

CHAT, COMPLETIONS = "/chat/completions", "/completions"
SAME_NAME = ("ignore_eos", "tool_choice", "parallel_tool_calls")
"""Fields that go to `engine.add` unchanged. They are not in `OPTION_FIELDS`, so a job's plain rows can't set them."""
NO_EFFECT = {
    *("user", "metadata", "store", "safety_identifier", "service_tier", "prediction", "stream", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
"""Fields that decide how a reply is billed, logged or delivered, and not what it says."""
DEFAULT_ONLY = {"suffix": "", "modalities": ["text"], "min_tokens": 0, "skip_special_tokens": True}
"""Fields that are accepted only with the value that asks for nothing."""


@dataclass(frozen=True)
class Order:
    """What one body asks for."""

    chat: bool
    prompts: list[Any]
    options: dict[str, Any]
    n: int = 1
    """The number of replies to each prompt."""
    echo: bool = False
    """Whether each reply starts with its prompt."""
    echo_only: bool = False
    """Whether `max_tokens` was 0. The engine still generates one token, which the reply leaves out."""

    @property
    def num_replies(self) -> int:
        return len(self.prompts) * self.n


def read_batch_line(line: Mapping[str, Any]) -> Order:
    """Read one line of a batch file, which gets one reply. Azure writes the url without /v1."""
    url = line.get("url")
    if not (isinstance(url, str) and url.removeprefix("/v1") in (CHAT, COMPLETIONS)):
        raise UsageError(f"url is {url!r:.60}; only /v1{CHAT} and /v1{COMPLETIONS} can be answered.")
    order = read_body(line.get("body"), chat=url.endswith(CHAT))
    if order.num_replies > 1:
        cause = f"n is {order.n}" if order.n > 1 else f"the body has {len(order.prompts)} prompts"
        raise UsageError(f"{cause}, and a line gets one reply; give each reply a line of its own.")
    return order


def read_body(body: object, chat: bool, jinja: str = "") -> Order:
    """Read every field except "model", which the caller checks. `jinja` is the model's chat template."""
    if not isinstance(body, Mapping):
        raise UsageError(f"the body is {body!r:.60}; pass a JSON object.")
    fields = {name: value for name, value in body.items() if value is not None and name not in {"model", *NO_EFFECT}}
    prompts = _take_prompts(fields, chat)
    n = _take_n(fields)
    echo = False
    if not (chat and fields.get("echo")):  # A chat can't echo, so its field stays and is refused below.
        echo = read_switch("echo", fields.pop("echo", False))
    echo_only = echo and fields.get("max_tokens") == 0
    if echo_only:
        fields["max_tokens"] = 1
    effort = fields.pop("reasoning_effort", None) if chat and "reasoning_effort" in jinja else None
    _refuse_others(fields, chat)

    options = read_options(fields) | {name: fields[name] for name in SAME_NAME if name in fields}
    if echo and options.get("logprobs") is not None:
        options["prompt_logprobs"] = options["logprobs"]
    if effort is not None and isinstance(variables := options.get("template_args", {}), dict):
        options["template_args"] = variables | {"reasoning_effort": effort}
    return Order(chat, prompts, options, n, echo, echo_only)


def read_switch(name: str, value: object) -> bool:
    if value is not None and not isinstance(value, bool):
        raise UsageError(f"{name} is {value!r:.60}; pass true or false.")
    return bool(value)


def _take_prompts(fields: dict[str, Any], chat: bool) -> list[Any]:
    name = "messages" if chat else "prompt"
    if name not in fields:
        raise UsageError(f'the body has no "{name}", which /v1{CHAT if chat else COMPLETIONS} needs; add it.')
    match fields.pop(name):
        case [Mapping(), *_] as messages if chat:
            return [messages]
        case other if chat:
            raise UsageError(f'messages is {other!r:.60}; pass a list such as [{{"role": "user", "content": "Hi"}}].')
        case prompt if _is_text_or_ids(prompt):
            return [prompt]
        case [_, *_] as prompts if all(map(_is_text_or_ids, prompts)):
            return list(prompts)
        case other:
            raise UsageError(f"prompt is {other!r:.60}; pass a string, a list of token ids, or a list of either.")


def _is_text_or_ids(prompt: object) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and {type(token) for token in prompt} == {int})


def _take_n(fields: dict[str, Any]) -> int:
    n = fields.pop("n", 1)
    require_count("n", n)
    if (best_of := fields.pop("best_of", n)) != n:
        raise UsageError(f"best_of is {best_of!r:.60}, and replies are not ranked; ask for n replies with logprobs.")
    return n


def _refuse_others(fields: Mapping[str, Any], chat: bool) -> None:
    for name, value in fields.items():
        if name in DEFAULT_ONLY:
            if value != DEFAULT_ONLY[name]:
                raise UsageError(f"{name} is {value!r:.60}, and only {DEFAULT_ONLY[name]!r} is supported; remove it.")
        elif name not in (*OPTION_FIELDS, *SAME_NAME):
            raise UsageError(f"{name:.60} is not supported in /v1{CHAT if chat else COMPLETIONS} here; remove it.")
