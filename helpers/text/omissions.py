"""A template silently leaves out what it was not written for, and the model then answers without having seen it."""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from helpers.errors import UsageError, warn_once
from helpers.text.messages import SYSTEM_ROLES, Message
from helpers.text.rendering import PROBE, QUESTION, Renderer
from helpers.text.tools import function_of

CURE = "use a model that was trained with tools, or pass Jinja source that writes them as template="
TOOL_CURE = f"pass tool_choice='required' or a named function, which a grammar enforces; or {CURE}"


def leaves_out_tools(renderer: Renderer) -> bool:
    """Whether a Jinja template writes the same prompt with the tools as without them."""
    prompt = replace(renderer, tools=[]).render_if_possible([QUESTION])
    return not renderer.is_plain and prompt == renderer.render_if_possible([QUESTION])


def check_omissions(renderer: Renderer, messages: Sequence[Message]) -> None:
    """Add a label to each text that is at risk, render again, and see whether a label is missing.

    A call with tools can't work then, and is refused. Any other call gets transformers' own prompt, and a warning.
    """
    if renderer.raw:
        return
    tools, copies = deepcopy(renderer.tools), [deepcopy(dict(message)) for message in messages]
    at_risk = list(_texts_at_risk(tools, copies, TOOL_CURE if renderer.choice.mode == "auto" else CURE))
    if not at_risk:
        return
    for number, (holder, key, _) in enumerate(at_risk):
        holder[key] += f"{PROBE}{number}x"
    written = set(re.findall(rf"{PROBE}(\d+)x", replace(renderer, tools=tools).render(copies)))
    for number, (_, _, complaint) in enumerate(at_risk):
        if str(number) in written:
            continue
        if tools:
            raise UsageError(f"this chat template leaves out {complaint}.")
        warn_once(f"This chat template leaves out {complaint}.")


def _texts_at_risk(
    tools: list[dict[str, Any]], messages: list[dict[str, Any]], tool_cure: str
) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Yield the dict and the key that hold each text, and what to say if the text is left out."""
    for function in map(function_of, tools):
        yield function, "name", f"the tool {function['name']}; {tool_cure}"
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            yield message, "content", f"the tool's result in message {index}; {CURE}"
        if message["role"] in SYSTEM_ROLES and index > 0:
            yield message, "content", f"the instructions in message {index}; move them into the first message"
        for number, function in enumerate(map(function_of, message.get("tool_calls", []))):
            cure = "give each call a message of its own, followed by its result" if number else CURE
            yield function, "name", f"the call to {function['name']} in message {index}; {cure}"
