"""Lesson 03's pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets

from helpers.course.widgets.controls import explorer, text_box
from helpers.course.widgets.page import Markup, abridged, chip, join, legend, paragraph
from helpers.text.control import ControlTokens, encode_with_controls
from helpers.text.encoding import Encoder
from helpers.text.templates import Template

ROLE_STYLES = {"system": "orange", "user": "blue", "assistant": "green"}


def tokens(tokenizer: Any, ids: Sequence[int]) -> Markup:
    """A prompt as the model reads it: a line for each message, coloured by the role that its header names."""
    controls = set(ControlTokens(Encoder(tokenizer)).ids.values())
    opened = [_role_after(tokenizer, ids[i + 1 : i + 4]) if token in controls else "" for i, token in enumerate(ids)]
    styles, style = [], "plain"
    for role in opened:
        style = ROLE_STYLES.get(role, style)
        styles.append(style)

    def draw(index: int) -> Markup:
        token = ids[index]
        new_line = paragraph() if opened[index] else ""
        return join(new_line, chip(tokenizer.decode(token), "strong" if token in controls else styles[index]))

    key = legend(strong="control token", **{style: role for role, style in ROLE_STYLES.items()})
    count = paragraph(f"{len(ids)} tokens, of which {sum(token in controls for token in ids)} are control tokens.")
    return join(key, abridged(len(ids), draw), count)


def _role_after(tokenizer: Any, ids: Sequence[int]) -> str:
    return next((role for role in ROLE_STYLES if tokenizer.decode(ids).startswith(role)), "")


def template_explorer(tokenizers: Mapping[str, Any]) -> ipywidgets.VBox:
    """One conversation under several templates, with a last message that is the learner's to type."""

    def render(model: str, system: str, message: str, escape: bool) -> Markup:
        tokenizer = tokenizers[model]
        said = [("system", system)] * bool(system) + [("user", "Hi!"), ("assistant", "Hello there."), ("user", message)]
        messages = [{"role": role, "content": content} for role, content in said]
        template = Template(tokenizer)
        ids = template.encode(messages) if escape else encode_with_controls(tokenizer, template.render(messages))
        return tokens(tokenizer, ids)

    return explorer(
        render,
        model=ipywidgets.Dropdown(options=list(tokenizers), description="template"),
        system=text_box("system message", "Be brief."),
        message=text_box("last message", "Who are you?"),
        escape=ipywidgets.Checkbox(False, description="keep content as text", indent=False),
    )
