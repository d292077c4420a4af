"""The rules of a grammar that holds a reply's tool calls to the tools' names and schemas."""

from collections.abc import Mapping
from functools import partial

from helpers.errors import UsageError
from helpers.text.lark import ANY_TEXT, string, symbols
from helpers.text.tool_choice import HeldCalls

BLANKS = r"/[\s\x1c-\x1f]*/"
"""What `str.lstrip` drops."""


def call_rules(
    calls: HeldCalls, argument_rules: Mapping[str, str], answer_rule: str, control_ids: Mapping[str, int]
) -> list[str]:
    """Define `reply`, which follows any reasoning. `argument_rules` has a rule for each tool, by its name."""
    layout, write = calls.layout, partial(symbols, control_ids=control_ids)
    rules = ["call: " + " | ".join(f"call_{number}" for number in range(len(argument_rules)))]
    for number, (name, rule) in enumerate(argument_rules.items()):
        head = write(layout.head.replace("NAME", name))
        rules += [f"call_{number}: {head} arguments_{number} {write(layout.tail)}", f"arguments_{number}: {rule}"]
    more = f"({write(layout.separator)} call)*" if calls.choice.parallel and layout.separator else ""
    rules.append(f"calls: {write(layout.before)} call {more} {write(layout.after)}")
    return rules + _reply_rules(calls, answer_rule, control_ids)


def _reply_rules(calls: HeldCalls, answer_rule: str, control_ids: Mapping[str, int]) -> list[str]:
    layout = calls.layout
    tag, has_token = symbols(layout.tag, control_ids), layout.tag in control_ids
    if layout.may_be_bare:
        tag = f"{tag}?" if has_token else ""
    if calls.choice.mode == "required":
        return [f"reply: {tag} calls"]
    if answer_rule and (layout.may_be_bare or not has_token):
        raise UsageError(
            "No token marks this model's tool calls, so a call can't be told from an answer that fits a schema, a "
            "regex or choices; pass tool_choice='none' for the answer, or 'required' for a call."
        )
    if answer_rule or layout.open_answer:
        open_answer = symbols(layout.open_answer, control_ids)
        return [f"reply: {tag} calls | {open_answer} answer", f"answer: {answer_rule or ANY_TEXT}"]
    if layout.may_be_bare:  # The parser reads a call wherever the answer starts with "{", after any reasoning.
        starts = " | ".join(string(start) for start in ("{", calls.reasoning_tag) if start)
        return [f"reply: {tag} calls | TEXT", f"TEXT: {ANY_TEXT} & ~({BLANKS} ({starts}) {ANY_TEXT})"]
    if has_token:
        return [f"reply: {ANY_TEXT} ({tag} calls)?"]
    return [f"reply: {ANY_TEXT} | lead calls", f"lead[lazy]: {ANY_TEXT} {tag}"]
