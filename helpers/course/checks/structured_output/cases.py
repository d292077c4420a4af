"""Lesson 18's exercises: what an answer is run on, and how it is observed."""

import json
import random
from collections.abc import Callable
from typing import Any

from helpers.course.cached_model import CachedModel
from helpers.course.checking import Case, Exercise, require, strictly
from helpers.course.checks.structured_output import mistakes, props
from helpers.course.checks.structured_output.props import Moves, on_machine
from helpers.course.checks.structured_output.reference import (
    Call,
    Messages,
    constrained_reply,
    forced_text,
    forced_tokens,
    parse_tool_call,
    run_tool,
    token_mask,
    tool_loop,
    walk,
)

Answer = Callable[..., Any]

_LAUGH = {0: {"h": 1}, 1: {"a": 2}, 2: {"h": 1, "!": 3}, 3: {}}, {2, 3}
_VOCAB = ["h", "a", "!", "ha", "aha", "a!", "hh", ""]
_END = 7
_ROUND_TRIP = {0: {"a": 1}, 1: {"b": 0}}, {1}
_YES_NO_NONE = {0: {"y": 1, "n": 3}, 1: {"e": 2}, 2: {"s": 6}, 3: {"o": 4}, 4: {"n": 5}, 5: {"e": 6}, 6: {}}, {4, 6}


def _showing(*names: str) -> Callable[..., dict[str, Any]]:
    """A case starts with the machine's two fields, and goes on with the arguments of these names."""
    return lambda *case: dict(zip(["machine.moves", "machine.accepting", *names], case, strict=True))


def _observe(answer: Answer, moves: Moves, accepting: set[int], *others: Any) -> Any:
    return on_machine(moves, accepting, lambda machine: answer(machine, *others))


# walk


def _draw_walk(rng: random.Random) -> Case:
    moves, accepting = props.any_machine(rng)
    start = state = rng.choice(list(moves))
    text = ""
    for _ in range(rng.randint(0, 5)):
        text += rng.choice(list(moves[state]) if rng.random() < 0.85 else props.LETTERS)
        state = moves[state].get(text[-1], state)
    return moves, accepting, start, text


WALK = Exercise(
    reference=walk,
    examples=[
        *((*_LAUGH, *case) for case in [(0, "ha"), (0, "h"), (1, "aha"), (0, "hh"), (0, "ah"), (2, "!h"), (2, "")]),
        (*_ROUND_TRIP, 0, "aba"),
    ],
    draw=_draw_walk,
    draws=60,
    run=_observe,
    shown=_showing("state", "text"),
    mistakes=mistakes.for_walk,
)


# token_mask


def _any_end_id(rng: random.Random, vocab: list[str]) -> int:
    return rng.choice([token for token, text in enumerate(vocab) if not text])


def _draw_mask(rng: random.Random) -> Case:
    moves, accepting = props.any_machine(rng)
    vocab = props.any_vocab(rng, num_longer=5, num_controls=2)
    return moves, accepting, rng.choice(list(moves)), vocab, _any_end_id(rng, vocab)


TOKEN_MASK = Exercise(
    reference=token_mask,
    examples=[
        *((*_LAUGH, state, _VOCAB, _END) for state in range(4)),
        (*_LAUGH, 2, ["", "", "h", "a"], 1),
        (*_ROUND_TRIP, 1, ["a", "b", "ba", ""], 3),
        ({0: {" ": 1}, 1: {}}, {1}, 0, ["a", " ", ""], 2),
    ],
    draw=_draw_mask,
    draws=40,
    run=_observe,
    shown=_showing("state", "vocab", "end_id"),
    mistakes=mistakes.for_token_mask,
    uses=["walk"],
)


# constrained_reply


def _observe_reply(
    answer: Answer,
    moves: Moves,
    accepting: set[int],
    prompt: list[int],
    vocab: list[str],
    end_id: int,
    max_new_tokens: int,
    rankings: list[list[int]],
) -> Any:
    backend: Any = props.ScriptedBackend(prompt, rankings)
    model, given = CachedModel(backend), list(prompt)
    result = on_machine(moves, accepting, lambda machine: answer(model, prompt, machine, vocab, end_id, max_new_tokens))
    is_pair = isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], list)
    require(is_pair, 'Return two things: the list of ids, and "stop" or "length".')
    text = [*given, *result[0], end_id]
    require(
        model.ids == text[: len(model.ids)],
        "The model's cache must hold the prompt and then the reply, with each token once. `feed` adds to the cache, so "
        "feed the prompt in the first pass, and only the newest token in each later pass.",
    )
    return result


def _show_reply(*case: Any) -> dict[str, Any]:
    *arguments, rankings = case
    favourites = {f"(step {step}: ids, best first)": ranking for step, ranking in enumerate(rankings, 1)}
    return _showing("prompt", "vocab", "end_id", "max_new_tokens")(*arguments) | favourites


def _draw_reply(rng: random.Random) -> Case:
    vocab, limit = props.any_vocab(rng, num_longer=4, num_controls=2), rng.randint(1, 5)
    prompt = rng.choices(range(len(vocab)), k=rng.randint(1, 3))
    rankings = [rng.sample(range(len(vocab)), len(vocab)) for _ in range(limit)]
    return *props.any_machine(rng), prompt, vocab, _any_end_id(rng, vocab), limit, rankings


def _laughing(*favourites: list[int]) -> Case:
    """A reply of at most one token for each list of favourites. The other tokens rank below those."""
    rankings = [[*first, *(token for token in range(len(_VOCAB)) if token not in first)] for first in favourites]
    return *_LAUGH, [2, 6], _VOCAB, _END, len(rankings), rankings


CONSTRAINED_REPLY = Exercise(
    reference=constrained_reply,
    examples=[
        _laughing([6, 0]),
        _laughing([6, 3], [_END]),
        _laughing([0], [_END, 4], [2], [0]),
        _laughing([3], [3]),
    ],
    draw=_draw_reply,
    draws=40,
    run=_observe_reply,
    shown=_show_reply,
    note="This check's model follows a script: it ranks the ids as shown, and all its logits are negative.",
    mistakes=mistakes.for_constrained_reply,
    uses=["walk", "token_mask"],
)


# forced_text


def _draw_forced_text(rng: random.Random) -> Case:
    return *props.chain_machine(rng), rng.randint(0, 2)


FORCED_TEXT = Exercise(
    reference=forced_text,
    examples=[
        *((*_YES_NO_NONE, state) for state in (1, 3, 4, 0, 6)),
        ({0: {"a": 1}, 1: {"b": 2, "c": 2}, 2: {"a": 3}, 3: {}}, {3}, 0),
    ],
    draw=_draw_forced_text,
    draws=60,
    run=_observe,
    shown=_showing("state"),
    mistakes=mistakes.for_forced_text,
)


# forced_tokens


def _observe_forcing(answer: Answer, moves: Moves, accepting: set[int], state: int, vocab: list[str]) -> Any:
    def encode(text: str) -> list[int]:
        require(isinstance(text, str), f"`encode` needs a string, and got {text!r}.")
        return props.longest_first(vocab, text)

    return _observe(answer, moves, accepting, state, vocab, encode)


_IS_A_OR_B = {0: {"i": 1}, 1: {"s": 2}, 2: {" ": 3}, 3: {"A": 4, "B": 4}, 4: {}}, {4}

FORCED_TOKENS = Exercise(
    reference=forced_tokens,
    examples=[
        *((*_IS_A_OR_B, 0, ["is", " ", "A", "B", longer]) for longer in (" A", " C", "AB")),
        (*_IS_A_OR_B, 0, ["i", "s ", "A", "B", "s A", "s C"]),
        (*_IS_A_OR_B, 1, ["i", "s", " ", "A", "B", " B"]),
        (*_IS_A_OR_B, 3, ["is", " ", "A", "B"]),
        ({0: {"a": 1}, 1: {"a": 2}, 2: {"b": 3, "c": 3}, 3: {}}, {3}, 0, ["a", "b", "c", "ab"]),
        ({0: {"a": 1}, 1: {"b": 0, "c": 2}, 2: {}}, {2}, 0, ["a", "b", "c", "ab"]),
        ({0: {"a": 1}, 1: {"b": 2, "c": 3}, 2: {"c": 3}, 3: {}}, {3}, 0, ["a", "b", "c", "ab"]),
    ],
    draw=lambda rng: (*_draw_forced_text(rng), props.any_vocab(rng, num_longer=14, num_controls=1)),
    draws=300,
    run=_observe_forcing,
    shown=_showing("state", "vocab"),
    note="In this check, `encode` always takes the longest token that fits.",
    mistakes=mistakes.for_forced_tokens,
    uses=["walk", "token_mask", "forced_text"],
)


# parse_tool_call


def _tagged(inside: object) -> str:
    return f"<tool_call>{inside if isinstance(inside, str) else json.dumps(inside)}</tool_call>"


def _call(name: object, **arguments: object) -> Call:
    return {"name": name, "arguments": arguments}


def _draw_call(rng: random.Random) -> Call:
    a, b = rng.randint(10, 99), rng.randint(0, 4)
    good = [_call("divide", a=a, b=b), _call("divide", b=b, a=a), _call("stock", item="kettles"), _call("today")]
    bad = [_call("stock", item="pianos"), _call("divide", a=a), _call(rng.choice(["print", "weather"]), city="Lima")]
    return rng.choice(good + bad)


def _draw_text(rng: random.Random) -> Case:
    call = rng.choice([_draw_call(rng), _call("find", words="a } b", exact=True, near={"city": None})])
    written = json.dumps(call, indent=rng.choice([None, None, 1]))
    wrong_forms = [[call], call["name"], {"name": call["name"]}, call | {"name": 7}, call | {"arguments": "{}"}]
    malformed = [written[:-1], repr(call), *map(json.dumps, wrong_forms)]
    well_formed = [_tagged(written), _tagged(f"\n{written}\n"), _tagged(written) + _tagged(_draw_call(rng))]
    untagged = [written, f"<tool_call>{written}", f"{written}</tool_call>"]
    misleading = [_tagged([1, 2]) + _tagged(written), f"</tool_call>{_tagged(written)}"]
    middle = rng.choice([*well_formed * 3, *untagged, *misleading, *map(_tagged, malformed)])
    return (rng.choice(["", "", "Let me look. "]) + middle + rng.choice(["", "", " Done."]),)


_TODAY = json.dumps(_call("today"))

PARSE_TOOL_CALL = Exercise(
    reference=parse_tool_call,
    examples=[
        (text,)
        for text in [
            _tagged(_TODAY),
            "It is Monday.",
            f"Let me look. {_tagged(_TODAY)} Done.",
            _tagged(_TODAY[:-1]),
            f"<tool_call>{_TODAY}",
            _TODAY,
            f"{_TODAY}</tool_call>",
            _tagged(repr(_call("today"))),
            _tagged("[1, 2]"),
            _tagged({"name": "today"}),
            _tagged({"arguments": {}}),
            _tagged({"name": "today", "arguments": "{}"}),
            _tagged(_call(["today"])),
            _tagged(f"\n{json.dumps(_call('find', exact=True))}\n"),
            _tagged(_TODAY) + _tagged(_call("stock", item="lamps")),
            _tagged("[1, 2]") + _tagged(_TODAY),
            f"</tool_call>{_tagged(_TODAY)}",
        ]
    ],
    draw=_draw_text,
    draws=60,
    mistakes=mistakes.for_parse_tool_call,
    forbids=["eval", "exec"],
)


# run_tool

_TOOLS_NOTE = "The tools are divide(a, b), stock(item) and today(). divide raises if b is 0, and stock for pianos."


def _observe_call(answer: Answer, call: Call) -> dict[str, Any]:
    ran: list[str] = []
    return {"result": answer(call, props.recording_tools(ran)), "tools that ran": ran}


RUN_TOOL = Exercise(
    reference=run_tool,
    examples=[
        (_call("today"),),
        (_call("divide", a=6, b=2),),
        (_call("divide", b=2, a=6),),
        (_call("weather"),),
        (_call("divide", a=6, b=0),),
        (_call("stock", item="pianos"),),
        (_call("stock", item="kettles"),),
        (_call("divide", a=6),),
    ],
    draw=lambda rng: (_draw_call(rng),),
    draws=40,
    run=_observe_call,
    note=_TOOLS_NOTE,
    mistakes=mistakes.for_run_tool,
    forbids=["eval", "exec"],
)


# tool_loop


def _observe_loop(answer: Answer, messages: Messages, max_rounds: int, replies: list[str]) -> dict[str, Any]:
    ran: list[str] = []
    seen: list[int] = []

    def ask(conversation: Messages) -> str:
        require(isinstance(conversation, list), "`ask` needs the whole conversation, as a list of messages.")
        require(len(seen) < 20, "Your function called `ask` 20 times, and was stopped. Does the loop end?")
        seen.append(len(conversation))
        return replies[min(len(seen), len(replies)) - 1]

    result = answer(ask, messages, props.recording_tools(ran), max_rounds)
    return {"result": result, "messages given to each ask": seen, "tools that ran": ran}


def _draw_loop(rng: random.Random) -> Case:
    calls = [rng.choice(["", "Wait. "]) + _tagged(_draw_call(rng)) for _ in range(rng.randint(0, 3))]
    system = [{"role": "system", "content": "Be brief."}] * rng.randint(0, 1)
    return [*system, *_QUESTION], rng.randint(1, 4), [*calls, rng.choice(["Done.", " Done.\n", _tagged(_TODAY[:-1])])]


_QUESTION = [{"role": "user", "content": "Day?"}]

TOOL_LOOP = Exercise(
    reference=tool_loop,
    examples=[
        (_QUESTION, 3, ["Monday."]),
        (_QUESTION, 3, ["Monday.\n"]),
        (_QUESTION, 3, [_tagged(_TODAY), "Monday."]),
        (_QUESTION, 1, [_tagged(_TODAY), "Monday."]),
        (_QUESTION, 3, [_tagged(_call("day")), _tagged(_TODAY), "Monday."]),
        (_QUESTION, 2, [_tagged(_TODAY)] * 3),
        (_QUESTION, 3, [_tagged(_TODAY[:-1]), "Monday."]),
    ],
    draw=_draw_loop,
    draws=40,
    run=_observe_loop,
    shown=lambda messages, limit, replies: {"messages": messages, "max_rounds": limit, "(ask's replies)": replies},
    note=_TOOLS_NOTE,
    mistakes=mistakes.for_tool_loop,
    uses=["parse_tool_call", "run_tool"],
)

EXERCISES = strictly(
    WALK, TOKEN_MASK, CONSTRAINED_REPLY, FORCED_TEXT, FORCED_TOKENS, PARSE_TOOL_CALL, RUN_TOOL, TOOL_LOOP
)
