"""Lesson 05's pictures."""

from collections.abc import Callable
from typing import Any

import ipywidgets

from helpers.course.widgets.controls import failure, text_box
from helpers.course.widgets.page import Markup, abridged, alert, chip, join, legend, table

Messages = list[dict[str, str]]

LONGEST_PROMPT = 2048  # Tokens. Attention's memory grows with the square, and a widget can't be interrupted.


def splits(tokenizer: Any, rows: dict[str, list[int]]) -> Markup:
    """Several ways to cut a text into tokens."""
    return table([(name, join(*(chip(tokenizer.decode(token)) for token in ids))) for name, ids in rows.items()])


def reuse(tokenizer: Any, cached_ids: list[int], prompt: list[int], shared: int) -> Markup:
    """A prompt's tokens, a line of text to a line, coloured by whether the cache has them."""

    def draw(index: int) -> Markup:
        text = tokenizer.decode(prompt[index])
        return join(chip(text, "blue" if index < shared else "orange"), Markup("<br>" * text.endswith("\n")))

    counts = legend(
        blue=f"{shared} reused",
        orange=f"{len(prompt) - shared} to compute",
        plain=f"{len(cached_ids) - shared} to crop from the cache",
    )
    return join(abridged(len(prompt), draw), counts)


class ChatEditor(ipywidgets.VBox):
    """A live chat whose every message can be edited, above what sending it would cost.

    `reply` answers a prompt, and keeps `cached_ids` up to date. The last of `messages` is the user's, not yet sent.
    Undo takes back the last reply. A question typed after that reply waits in `queued` until the next Send.
    """

    def __init__(
        self,
        tokenizer: Any,
        messages: Messages,
        render: Callable[[Messages], str],
        reply: Callable[[str], str],
        cached_ids: list[int],
        reusable_prefix: Callable[[list[int], list[int]], int],
    ) -> None:
        self._tokenizer, self._render, self._reply = tokenizer, render, reply
        self._cached_ids, self._reusable_prefix = cached_ids, reusable_prefix
        self.fields = ipywidgets.VBox([self._field(message["role"], message["content"]) for message in messages])
        self.queued, self.view = ipywidgets.VBox(), ipywidgets.HTML()
        self.send_button = ipywidgets.Button(description="Send", button_style="primary")
        self.undo_button = ipywidgets.Button(description="Undo the last reply", layout={"width": "auto"})
        self.send_button.on_click(self._send)
        self.undo_button.on_click(self._undo)
        super().__init__([self.fields, ipywidgets.HBox([self.send_button, self.undo_button]), self.queued, self.view])
        self._draw()

    @property
    def messages(self) -> Messages:
        return [{"role": field.description, "content": field.value} for field in self.fields.children]

    def _field(self, role: str, content: str) -> ipywidgets.Textarea:
        field = text_box(role, content, placeholder="Your question" if role == "user" else "")
        field.observe(lambda _: self._draw(), names="value")
        return field

    def _prompt(self) -> list[int]:
        return self._tokenizer.encode(self._render(self.messages))

    def _has_reply(self) -> bool:
        return any(message["role"] == "assistant" for message in self.messages)

    def _draw(self, remark: Markup | str = "") -> None:
        self.send_button.disabled, self.send_button.description = False, "Send"
        self.undo_button.disabled = not self._has_reply()
        prompt = self._prompt()
        shared = int(self._reusable_prefix(self._cached_ids, prompt))
        self.view.value = join(remark, reuse(self._tokenizer, self._cached_ids, prompt, shared))

    def _objection(self) -> str:
        """Why the chat can't be sent, if it can't. The second half of a double click finds an empty box."""
        if not self.messages[-1]["content"].strip():
            return "Type a question in the last box, and then press Send."
        if (length := len(self._prompt())) > LONGEST_PROMPT:
            return f"The chat has {length:,} tokens, and this demo takes {LONGEST_PROMPT:,}. Shorten a message."
        return ""

    def _send(self, _: object) -> None:
        if objection := self._objection():
            self._draw(alert(objection))
            return
        self.send_button.disabled, self.send_button.description = True, "Replying…"
        self.undo_button.disabled = True
        remark = Markup()
        try:
            answer = self._reply(self._render(self.messages)).strip()
        except Exception as error:  # `reply` calls the learner's function.
            remark = failure(error)
        else:
            self.fields.children += (self._field("assistant", answer), self._next_question())
        finally:
            self._draw(remark)

    def _next_question(self) -> ipywidgets.Textarea:
        """Take the first question's box from the queue, or else make an empty box."""
        field, *others = [box for box in self.queued.children if box.value.strip()] or [self._field("user", "")]
        self.queued.children, field.description = others, "user"
        return field

    def _undo(self, _: object) -> None:
        if not self._has_reply():  # A second click can arrive before the button is disabled.
            return
        *earlier, _reply, typed = self.fields.children
        self.fields.children = earlier
        if typed.value.strip():  # The box itself moves, since keystrokes may still be on their way to it.
            typed.description = "next question"
            self.queued.children = (typed, *self.queued.children)
        self._draw()
