"""Other right answers to lesson 18."""

import json
import re

import torch

from helpers.course.checks.structured_output.reference import forced_text, parse_tool_call, run_tool, token_mask, walk


def walk_by_recursion(machine, state, text):
    if state is None or not text:
        return state
    return walk_by_recursion(machine, machine.moves[state].get(text[0]), text[1:])


def walk_by_trying(machine, state, text):
    try:
        for character in text:
            state = machine.moves[state][character]
    except KeyError:
        return None
    return state


def mask_by_filling(machine, state, vocab, end_id):
    mask = torch.zeros(len(vocab), dtype=torch.bool)
    for token, text in enumerate(vocab):
        if token == end_id:
            mask[token] = state in machine.accepting
        elif text:
            mask[token] = walk(machine, state, text) is not None
    return mask


def mask_by_ids(machine, state, vocab, end_id):
    ids = {token for token, text in enumerate(vocab) if text and walk(machine, state, text) in machine.moves}
    ids |= {end_id} if state in machine.accepting else set()
    return torch.tensor([token in ids for token in range(len(vocab))])


def reply_by_probabilities(model, prompt, machine, vocab, end_id, max_new_tokens):
    reply, logits = [], model.feed(prompt)
    for _ in range(max_new_tokens):
        state = walk(machine, 0, "".join(vocab[token] for token in reply))
        token = (logits[-1].softmax(-1) * token_mask(machine, state, vocab, end_id)).argmax().item()
        if token == end_id:
            return reply, "stop"
        reply.append(token)
        logits = model.feed([token])
    return reply, "length"


def reply_that_skips_passes(model, prompt, machine, vocab, end_id, max_new_tokens):
    tokens, state = list(prompt), 0
    for _ in range(max_new_tokens):
        ids = token_mask(machine, state, vocab, end_id).nonzero()[:, 0]
        best = 0 if len(ids) == 1 else model.feed(tokens[len(model.ids) :])[0, ids].argmax()
        if ids[best] == end_id:
            return tokens[len(prompt) :], "stop"
        tokens.append(int(ids[best]))
        state = walk(machine, state, vocab[tokens[-1]])
    return tokens[len(prompt) :], "length"


def text_by_recursion(machine, state):
    if state in machine.accepting or len(machine.moves[state]) != 1:
        return ""
    character = next(iter(machine.moves[state]))
    return character + text_by_recursion(machine, machine.moves[state][character])


def text_by_counting_options(machine, state):
    characters = []
    while True:
        options = [*machine.moves[state], *[None] * (state in machine.accepting)]
        if len(options) > 1 or options == [None]:
            return "".join(characters)
        characters += options
        state = machine.moves[state][options[0]]


def tokens_by_the_extra_characters(machine, state, vocab, encode):
    text = forced_text(machine, state)
    ids = encode(text)
    for other in vocab if ids else []:
        extra = other.removeprefix(vocab[ids[-1]])
        if extra and extra != other and walk(machine, state, text + extra) is not None:
            return ids[:-1]
    return ids


def tokens_by_the_mask(machine, state, vocab, encode):
    ids = encode(forced_text(machine, state))
    if not ids:
        return []
    for token in ids[:-1]:
        state = walk(machine, state, vocab[token])
    mask = token_mask(machine, state, [*vocab, ""], len(vocab))
    rivals = [text for token, text in enumerate(vocab) if mask[token] and len(text) > len(vocab[ids[-1]])]
    return ids[:-1] if rivals else ids


def parse_by_pattern(reply):
    found = re.search(r"<tool_call>(.*?)</tool_call>", reply, re.DOTALL)
    try:
        call = json.loads(found[1])
        return call if type(call["name"]) is str and type(call["arguments"]) is dict else None
    except (TypeError, KeyError, json.JSONDecodeError):
        return None


def parse_by_matching(reply):
    try:
        start = reply.index("<tool_call>") + len("<tool_call>")
        value = json.loads(reply[start : reply.index("</tool_call>", start)])
    except ValueError:
        return None
    match value:
        case {"name": str(name), "arguments": dict(arguments)}:
            return {"name": name, "arguments": arguments}
    return None


def run_by_get(call, tools):
    tool = tools.get(call["name"])
    if tool is None:
        return "Error: there is no tool named " + call["name"]
    try:
        result = tool(**call["arguments"])
    except Exception as error:
        result = "Error: " + str(error)
    return f"{result}"


def run_by_raising(call, tools):
    try:
        if call["name"] not in tools:
            raise LookupError(f"there is no tool named {call['name']}")
        return str(tools[call["name"]](**call["arguments"]))
    except Exception as error:
        return f"Error: {error}"


def loop_by_recursion(ask, messages, tools, max_rounds):
    if max_rounds == 0:
        return messages
    messages = [*messages, {"role": "assistant", "content": ask(messages)}]
    if call := parse_tool_call(messages[-1]["content"]):
        result = {"role": "tool", "content": run_tool(call, tools)}
        return loop_by_recursion(ask, [*messages, result], tools, max_rounds - 1)
    return messages


def loop_with_a_list_of_new_messages(ask, messages, tools, max_rounds):
    new = []
    while len(new) < 2 * max_rounds and len(new) % 2 == 0:
        reply = ask(messages + new)
        new.append({"role": "assistant", "content": reply})
        if call := parse_tool_call(reply):
            new.append({"role": "tool", "content": run_tool(call, tools)})
    return messages + new


RIGHT = {
    "walk": [walk_by_recursion, walk_by_trying],
    "token_mask": [mask_by_filling, mask_by_ids],
    "constrained_reply": [reply_by_probabilities, reply_that_skips_passes],
    "forced_text": [text_by_recursion, text_by_counting_options],
    "forced_tokens": [tokens_by_the_extra_characters, tokens_by_the_mask],
    "parse_tool_call": [parse_by_pattern, parse_by_matching],
    "run_tool": [run_by_get, run_by_raising],
    "tool_loop": [loop_by_recursion, loop_with_a_list_of_new_messages],
}
