"""From a prompt to the token ids that the model was trained to expect, and from there to the reply's text."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

from helpers.errors import UsageError
from helpers.text.control import ControlTokens
from helpers.text.encoding import Encoder
from helpers.text.messages import Message, Prompt, check_text
from helpers.text.omissions import check_omissions, leaves_out_tools
from helpers.text.parsing import Start
from helpers.text.rendering import ANSWER, PROBE, QUESTION, Renderer
from helpers.text.replies import Preamble, ReplyFormat
from helpers.text.streaming import Detokenizer, ReplyText
from helpers.text.tool_choice import read_tool_choice
from helpers.text.tools import standard_template_args, standard_tools
from helpers.text.user_bot import USER, USER_STUBS


def automatic_prefix(tokenizer: Any) -> list[int]:
    """Return the ids that the tokenizer puts before any text: one BOS for Llama, nothing for GPT-2."""
    return Encoder(tokenizer).automatic_prefix()


class PromptTooLong(UsageError):
    """A prompt so far past the context that it was not encoded."""


class Template:
    """A tokenizer with a chat format: its own (None), "user-bot", or Jinja source. Threads may share one.

    With `raw`, the template gets the messages unchanged, a new turn follows them, and replies are not parsed.
    Without `holds_calls`, no tool is strict, and a reply under a constraint can't call a tool. Older jobs need that.
    """

    def __init__(self, tokenizer: Any, source: str | None = None, raw: bool = False, holds_calls: bool = True) -> None:
        is_jinja = isinstance(source, str) and ("{{" in source or "{%" in source)
        if not (source is None or source == "user-bot" or is_jinja):
            raise UsageError(
                f"template is {source!r:.60}; pass None for the tokenizer's own, 'user-bot', or Jinja source."
            )
        self.tokenizer, self._holds_calls = tokenizer, holds_calls
        self._encoder = Encoder(tokenizer)
        self._prefix = self._encoder.automatic_prefix()
        self._use(Renderer(tokenizer, source, raw=raw))

    def _use(self, renderer: Renderer) -> None:
        self.renderer = renderer
        sample = replace(renderer, tools=[], template_args={}).render_if_possible([QUESTION, ANSWER, QUESTION])
        self._controls = ControlTokens(self._encoder, sample, "" if renderer.raw else renderer.jinja)
        self.format = ReplyFormat(renderer, self._encoder, self._holds_calls)
        after = renderer.render_if_possible([QUESTION, ANSWER]).partition(PROBE)[2].lstrip()
        closers = {index for token, index in self._controls.ids.items() if after.startswith(token)}
        self.end_ids = frozenset({self.tokenizer.eos_token_id, *self.format.end_ids(closers)} - {None})
        """The tokenizer's end token, and the control tokens with which the template closes the assistant's turn."""

    def using(
        self,
        tools: Sequence[Any] | None,
        template_args: Mapping[str, Any] | None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
    ) -> Self:
        """Return this template with other tools, and with more arguments. None keeps the template's tools."""
        if all(option is None for option in (tools, template_args, tool_choice, parallel_tool_calls)):
            return self
        tools = self.renderer.tools if tools is None else standard_tools(tools)
        choice = read_tool_choice(tool_choice, parallel_tool_calls, tools)
        tools = [] if choice.mode == "none" else tools
        renderer = replace(self.renderer, tools=tools, choice=choice, describes_tools=False)
        if template_args is not None:
            renderer = replace(renderer, template_args=renderer.template_args | standard_template_args(template_args))
        if renderer.is_plain and renderer.template_args:
            raise UsageError("the 'user-bot' template has no variables; leave out template_args.")
        if choice.mode == "required" and leaves_out_tools(renderer) and renderer.has_system_role:
            renderer = replace(renderer, describes_tools=True)
        check_omissions(renderer, [QUESTION])
        changed = copy(self)
        changed._use(renderer)
        return changed

    def encode(self, prompt: Prompt, context_length: int | None = None) -> list[int]:
        """Encode a string as it is, or a conversation up to where the assistant goes on.

        A prompt far past `context_length` is refused before it is encoded. The caller checks the exact length.
        """
        if isinstance(prompt, str | list | tuple) and not prompt:
            raise UsageError("the prompt is empty; give some text to continue, or at least one message.")
        return self.encode_continued(prompt, "", context_length)

    def encode_continued(self, prompt: Prompt, continuation: str, context_length: int | None = None) -> list[int]:
        """Encode a prompt and the start of its reply as one text. After messages, `continuation` stays text."""
        if isinstance(prompt, str):
            self._refuse_template_options()
            check_text(prompt, "the prompt")
            self._refuse_huge(prompt, context_length)
            return self._with_prefix(self._encoder.encode(prompt + continuation))
        messages = self.renderer.prepare(prompt)
        self._refuse_huge(self.renderer.render(messages), context_length)  # A template may leave text out.
        check_omissions(self.renderer, messages)
        ids = self._controls.encode(messages, self.renderer, continuation)
        return self._with_prefix(ids) if self.renderer.is_plain else ids  # A Jinja template writes its own BOS.

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        return self.renderer.render(self.renderer.prepare(messages), add_generation_prompt)

    def _refuse_template_options(self) -> None:
        if self.renderer.tools or self.renderer.template_args:
            raise UsageError(
                "tools and template_args go through the chat template, and a string or token ids don't; "
                "give the prompt as messages, such as [{'role': 'user', 'content': 'Hi'}]."
            )

    def _refuse_huge(self, text: str, context_length: int | None) -> None:
        if context_length is not None and self._encoder.surely_exceeds(text, context_length):
            raise PromptTooLong(
                f"the prompt has {len(text):,} characters, and the context holds {context_length} tokens with the "
                "reply; shorten it, or use a model with a longer context."
            )

    def _with_prefix(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids

    def stop_ids(self, stops: Sequence[str]) -> frozenset[int]:
        """The id of each stop string that is exactly one control token."""
        return frozenset(self._controls.ids[stop] for stop in stops if stop in self._controls.ids)

    def preamble(self, prompt: Prompt, prompt_ids: Sequence[int]) -> Preamble:
        if isinstance(prompt, str):
            return Preamble()
        return self.format.preamble(self.format.start(prompt, prompt_ids))

    def reply_text(
        self, prompt: Prompt, prompt_ids: Sequence[int], stops: Sequence[str], constrained: bool = False
    ) -> ReplyText:
        """Prepare to read the reply. A reply to a string continues that string, and a chat reply starts a new text.

        A `constrained` answer is what the grammar allowed, so none of its characters is dropped.
        """
        if isinstance(prompt, str):
            self._refuse_template_options()
            start, parser = Start("answer", continued=True), None
        else:
            start = self.format.start(prompt, prompt_ids)
            parser = self.format.parser(start, constrained)
        if constrained:  # After any text, SentencePiece keeps a first space.
            return ReplyText(Detokenizer(self.tokenizer, self._encoder.encode("a")), stops, parser=parser)
        detokenizer = Detokenizer(self.tokenizer, prompt_ids if start.continued or self.renderer.is_plain else ())
        separator = start.trimmed if start.place == "answer" else ""
        special = self._controls.special
        if self.renderer.is_plain and not isinstance(prompt, str):
            stops = [*stops, f"\n{USER}", USER]
            return ReplyText(detokenizer, stops, separator if start.continued else " ", USER_STUBS, special)
        one_call = self.renderer.choice.mode == "auto" and not self.renderer.choice.parallel
        return ReplyText(detokenizer, stops, separator, special_tokens=special, parser=parser, one_call=one_call)
