"""The text around the arguments of each family's tool calls, as a grammar makes the model write it.

The arguments are always JSON, even for a family that was trained on XML, because llguidance enforces schemas on JSON.
"""

from typing import NamedTuple


class CallLayout(NamedTuple):
    """A reply's calls are: tag, before, (head, arguments, tail) with `separator` between two calls, and after."""

    tag: str
    head: str
    """NAME stands for the tool's name."""
    tail: str = ""
    separator: str = ""
    """Empty if a reply can hold only one call."""
    before: str = ""
    after: str = ""
    may_be_bare: bool = False
    """Whether `tag` may be left out."""
    open_answer: str = ""
    """The text that starts an answer, if the reply has no call."""


QWEN = CallLayout("<tool_call>", '\n{"name": "NAME", "arguments": ', "}\n</tool_call>", "\n<tool_call>")
LLAMA = CallLayout("<|python_tag|>", '{"name": "NAME", "parameters": ', "}", "; ", may_be_bare=True)
MISTRAL = CallLayout("[TOOL_CALLS]", "NAME[ARGS]", separator="[TOOL_CALLS]")
MISTRAL_LIST = CallLayout("[TOOL_CALLS]", '{"name": "NAME", "arguments": ', "}", ", ", before="[", after="]")
GEMMA = CallLayout("<|tool_call>", "call:NAME", "<tool_call|>", "<|tool_call>")
HARMONY = CallLayout(
    "<|channel|>",
    "commentary to=functions.NAME <|constrain|>json<|message|>",
    open_answer="<|channel|>final<|message|>",
)
