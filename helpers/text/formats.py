"""Which markers a model writes around its reasoning and its tool calls.

They are recognised from the template and the vocabulary, which a fine-tune or a GGUF file keeps under any name.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from helpers.text.call_syntax import GEMMA, LLAMA, MISTRAL, MISTRAL_LIST, QWEN, CallSyntax, read_field
from helpers.text.messages import REASONING_KEYS


class ReasoningSyntax(NamedTuple):
    open: str
    close: str
    label: str = ""
    """Text that follows `open`, and is no part of the reasoning."""
    padding: str = ""
    """The characters that the template puts around the reasoning, and before the answer."""
    gap: str = ""
    """What the template writes between `close` and the answer."""


THINK_TAGS = ReasoningSyntax("<think>", "</think>", padding="\n", gap="\n\n")
MISTRAL_THINK = ReasoningSyntax("[THINK]", "[/THINK]")
GEMMA_CHANNEL = ReasoningSyntax("<|channel>", "<channel|>", label="thought\n", padding="\n")
HARMONY = ReasoningSyntax("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
"""gpt-oss writes a reply as several messages, so `harmony.py` reads all of it, calls included."""

CALLS_BY_SIGN = {"<|tool_call>": GEMMA, "<tool_call>": QWEN, "[TOOL_CALLS]": MISTRAL, "<|start_header_id|>": LLAMA}
"""The first of these that a template holds decides. Llama is last, since many of its fine-tunes use Qwen's tags."""

BRACKETED = re.compile(r"<.*>|\[.+\]", re.DOTALL)
"""Under a constraint, an added token such as <think> or [THINK] is a control token, even if it is not marked special.
The grammar and the reply's parser must agree on this rule."""


def reasoning_syntax(tokenizer: Any, jinja: str, added_tokens: Collection[str]) -> ReasoningSyntax | None:
    if "<|channel|>" in jinja and "<|message|>" in added_tokens:
        return HARMONY
    for known in (jinja, added_tokens):  # A model may reason although its template never mentions reasoning.
        for syntax in (THINK_TAGS, MISTRAL_THINK, GEMMA_CHANNEL):
            if syntax.open in known or syntax.close in known:
                return syntax
    field = _own_field(tokenizer, *REASONING_KEYS)
    return ReasoningSyntax(field["open"], field["close"], padding="\n") if field else None


def call_syntax(tokenizer: Any, jinja: str) -> CallSyntax | None:
    known = next((syntax for sign, syntax in CALLS_BY_SIGN.items() if sign in jinja), None)
    if known is MISTRAL and "[ARGS]" not in jinja:
        known = MISTRAL_LIST
    field = _own_field(tokenizer, "tool_calls")
    if not field or (known and field["open"] not in jinja):  # The caller may have passed another template.
        return known
    opening, closing = field["open"], field["close"]
    return CallSyntax(opening, closing, lambda body, tools: read_field(field, opening + body + closing, tools))


def _own_field(tokenizer: Any, *names: str) -> dict[str, Any] | None:
    """Find a field of the tokenizer's `response_template` whose markers are fixed strings, and not patterns."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for field in (fields[name] for name in names if name in fields):
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return field | {"open": field["open"].strip(), "close": field["close"].strip()}
    return None
