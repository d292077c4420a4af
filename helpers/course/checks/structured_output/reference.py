"""Lesson 18's right answers."""

import json
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from helpers.course.cached_model import CachedModel
from helpers.course.structured_output.machines import Machine

Encode = Callable[[str], list[int]]
Messages = list[dict[str, str]]
Ask = Callable[[Messages], str]
Call = dict[str, Any]
Tools = dict[str, Callable[..., Any]]


def walk(machine: Machine, state: int, text: str) -> int | None:
    """Return the state that `text` leads to from `state`, or None if the machine refuses a character."""
    for character in text:
        if character not in machine.moves[state]:
            return None
        state = machine.moves[state][character]
    return state


def token_mask(machine: Machine, state: int, vocab: list[str], end_id: int) -> Bool[Tensor, " vocab"]:
    """Return True for each token that may come next in `state`."""
    allowed = [text != "" and walk(machine, state, text) is not None for text in vocab]
    allowed[end_id] = state in machine.accepting
    return torch.tensor(allowed)


def constrained_reply(
    model: CachedModel, prompt: list[int], machine: Machine, vocab: list[str], end_id: int, max_new_tokens: int
) -> tuple[list[int], str]:
    """Return the greedy reply that the machine allows, and why it ended."""
    reply: list[int] = []
    state: Any = 0
    while len(reply) < max_new_tokens:
        logits = model.feed(reply[-1:] or prompt)[0]
        allowed = token_mask(machine, state, vocab, end_id)
        token = int(logits.masked_fill(~allowed, -torch.inf).argmax())
        if token == end_id:
            return reply, "stop"
        reply.append(token)
        state = walk(machine, state, vocab[token])
    return reply, "length"


def forced_text(machine: Machine, state: int) -> str:
    """Return the characters that must come next, up to the first choice."""
    text = ""
    while len(machine.moves[state]) == 1 and state not in machine.accepting:
        [(character, state)] = machine.moves[state].items()
        text += character
    return text


def forced_tokens(machine: Machine, state: int, vocab: list[str], encode: Encode) -> list[int]:
    """Return the ids of the forced text, without a last token that the model might want to make longer."""
    text = forced_text(machine, state)
    if not text:
        return []
    ids = encode(text)
    last = vocab[ids[-1]]
    before_last: Any = walk(machine, state, text.removesuffix(last))
    longer = [other for other in vocab if other.startswith(last) and other != last]
    can_grow = any(walk(machine, before_last, other) is not None for other in longer)
    return ids[:-1] if can_grow else ids


def parse_tool_call(reply: str) -> Call | None:
    """Return the call in `reply`, or None if the reply is only text."""
    _, _, after_opening = reply.partition("<tool_call>")
    inside, closing, _ = after_opening.partition("</tool_call>")
    if not closing:
        return None
    try:
        call = json.loads(inside)
    except ValueError:
        return None
    if not isinstance(call, dict):
        return None
    if not isinstance(call.get("name"), str) or not isinstance(call.get("arguments"), dict):
        return None
    return call


def run_tool(call: Call, tools: Tools) -> str:
    """Run one call, and return its result or its error as text for the model."""
    if call["name"] not in tools:
        return f"Error: there is no tool named {call['name']}"
    try:
        return str(tools[call["name"]](**call["arguments"]))
    except Exception as error:
        return f"Error: {error}"


def tool_loop(ask: Ask, messages: Messages, tools: Tools, max_rounds: int) -> Messages:
    """Return the conversation, continued until the model replies with no call, or `max_rounds` are used."""
    messages = list(messages)
    for _ in range(max_rounds):
        reply = ask(messages)
        messages.append({"role": "assistant", "content": reply})
        call = parse_tool_call(reply)
        if call is None:
            break
        messages.append({"role": "tool", "content": run_tool(call, tools)})
    return messages
