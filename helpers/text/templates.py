"""From a prompt to the token ids that the model was trained to expect, and from there to the reply's text."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import jinja2

from helpers.errors import UsageError
from helpers.text.control import ControlTokens
from helpers.text.encoding import Encoder
from helpers.text.messages import Message, Prompt, check_messages, check_text
from helpers.text.streaming import Detokenizer, ReplyText

USER, BOT = "< user>:", "< bot>:"
USER_STUBS = ("< user", "< user>", *(f"\n{USER[:length]}" for length in range(1, len(USER))))
"""The starts of the user's label that are dropped if a reply is cut off there. Within a line, "<" may be `1 < 2`."""
PROBE = "decodelab-probe"  # Content that no template writes by itself.
QUESTION, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": PROBE}


def render_user_bot(messages: Sequence[Message]) -> str:
    """Write a conversation as plain lines, ending where the bot speaks next.

    No space follows the last colon: a tokenizer attaches a space to the word after it, which is the model's to choose.
    A line of a message that starts with a speaker's label is indented, so that it can't start a turn.
    """
    speakers = {"system": "", "user": f"{USER} ", "assistant": f"{BOT} "}
    lines = [
        speakers[message["role"]]
        + message["content"].replace(f"\n{USER}", f"\n {USER}").replace(f"\n{BOT}", f"\n {BOT}")
        for message in messages
    ]
    return "\n".join([*lines, BOT])


def automatic_prefix(tokenizer: Any) -> list[int]:
    """Return the ids that the tokenizer puts before any text: one BOS for Llama, nothing for GPT-2."""
    return Encoder(tokenizer).automatic_prefix()


class PromptTooLong(UsageError):
    """A prompt so far past the context that it was not encoded."""


class Preamble(NamedTuple):
    """What a reply writes before its answer. A constraint leaves the reasoning free, and holds the answer."""

    open_reasoning: str | None = None
    """The text that starts the reasoning: empty if the prompt has started it, and None if the reply has none."""
    close_reasoning: str = ""
    """The text that ends the reasoning, with any whitespace that follows it."""
    open_answer: str = ""
    """The text that must come before the answer, with or without reasoning."""


class Template:
    """A tokenizer with a chat format: its own (None), "user-bot", or Jinja source. Threads may share one."""

    def __init__(self, tokenizer: Any, source: str | None = None) -> None:
        self._plain = source == "user-bot"
        is_jinja = isinstance(source, str) and ("{{" in source or "{%" in source)
        if not (source is None or self._plain or is_jinja):
            raise UsageError(
                f"template is {source!r:.60}; pass None for the tokenizer's own, 'user-bot', or Jinja source."
            )
        self.tokenizer, self._source = tokenizer, source
        self._encoder = Encoder(tokenizer)
        self._controls = ControlTokens(self._encoder, self._render_if_possible([QUESTION, ANSWER, QUESTION]))
        self._prefix = self._encoder.automatic_prefix()

    def using(self, tools: Sequence[Any] | None, template_args: Mapping[str, Any] | None) -> Self:
        """Return this template with tools and arguments. None keeps what the template has."""
        if tools or template_args:
            raise NotImplementedError
        return self

    def preamble(self, prompt: Prompt, prompt_ids: Sequence[int]) -> Preamble:
        return Preamble()

    def encode_continued(self, prompt: Prompt, continuation: str) -> list[int]:
        """Encode a prompt and the start of its reply as one text. After messages, `continuation` stays text."""
        if isinstance(prompt, str):
            return self._with_prefix(self._encoder.encode(prompt + continuation))
        reply = {"role": "assistant", "content": continuation}
        ids = self._controls.encode([*prompt, reply], lambda both: self.render(both[:-1]) + both[-1]["content"])
        return self._with_prefix(ids) if self._plain else ids

    def encode(self, prompt: Prompt, context_length: int | None = None) -> list[int]:
        """Encode a string as it is, or a conversation up to the start of the assistant's reply.

        A prompt far past `context_length` is refused before it is encoded. The caller checks the exact length.
        """
        if isinstance(prompt, str | list | tuple) and not prompt:
            raise UsageError("the prompt is empty; give some text to continue, or at least one message.")
        if isinstance(prompt, str):
            check_text(prompt, "the prompt")
            self._refuse_huge(prompt, context_length)
            return self._with_prefix(self._encoder.encode(prompt))
        check_messages(prompt)
        if unknown := {message["role"] for message in prompt} & self._unknown_roles:
            raise UsageError(
                f"this chat template has no {min(unknown)} role; move that text into a user message, "
                "or pass another template= (Jinja source, or 'user-bot', which takes a system message)."
            )
        self._refuse_huge(self.render(prompt), context_length)  # As rendered, since a template may leave text out.
        ids = self._controls.encode(prompt, self.render)
        return self._with_prefix(ids) if self._plain else ids  # A Jinja template writes its own BOS.

    def _refuse_huge(self, text: str, context_length: int | None) -> None:
        if context_length is not None and self._encoder.surely_exceeds(text, context_length):
            raise PromptTooLong(
                f"the prompt has {len(text):,} characters, and the context holds {context_length} tokens with the "
                "reply; shorten it, or use a model with a longer context."
            )

    def _with_prefix(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        if self._plain:
            return render_user_bot(messages)
        if self._source is None and not self.tokenizer.chat_template:
            raise UsageError(
                "this model has no chat template; pass template='user-bot' or the text of a Jinja template, "
                "or give the prompt as a string."
            )
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), chat_template=self._source, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:  # Jinja lets Python's own errors through.
            raise UsageError(
                f"the chat template failed with {str(error)!r}; change the messages or template=."
            ) from None

    def _render_if_possible(self, messages: Sequence[Message]) -> str:
        """Render some messages to see what the template writes. A template that fails or is missing writes nothing."""
        try:
            return self.render(messages, add_generation_prompt=False)
        except UsageError:
            return ""

    @cached_property
    def _unknown_roles(self) -> set[str]:
        """The roles whose messages the template rejects, or silently drops."""
        if self._plain:
            return {"tool"}
        self.render([QUESTION])  # If this fails too, the system role is not the cause.
        rendered = self._render_if_possible([{"role": "system", "content": PROBE}, QUESTION])
        return set() if PROBE in rendered else {"system"}

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokenizer's end token, and the control token with which the template closes the assistant's turn."""
        after = self._render_if_possible([QUESTION, ANSWER]).partition(PROBE)[2].lstrip()
        closers = {index for token, index in self._controls.ids.items() if after.startswith(token)}
        return frozenset({self.tokenizer.eos_token_id, *closers} - {None})

    def stop_ids(self, stops: Sequence[str]) -> frozenset[int]:
        """The ids that end a reply: the end tokens, and each stop string that is exactly one control token."""
        return self.end_ids | {self._controls.ids[stop] for stop in stops if stop in self._controls.ids}

    def reply_text(
        self, prompt: Prompt, prompt_ids: Sequence[int], stops: Sequence[str], constrained: bool = False
    ) -> ReplyText:
        """Prepare to read the reply. A reply to a string continues that string, and a chat reply starts a new text."""
        context = prompt_ids if isinstance(prompt, str) or self._plain else ()
        detokenizer, special = Detokenizer(self.tokenizer, context), self._controls.special
        if self._plain and not isinstance(prompt, str):
            stops = [*stops, f"\n{USER}", USER]
            return ReplyText(detokenizer, stops, separator=" ", stubs=USER_STUBS, special_tokens=special)
        return ReplyText(detokenizer, stops, special_tokens=special)
