"""Which tokens are scored when a continuation follows a prompt.

A tokenizer does not cut a text where the prompt happens to end. "The answer is " ends with a token for the space, and
"The answer is Paris" has one token for " Paris". So the prompt and the continuation are encoded as one text, and the
scored tokens start where that text's tokens first differ from the prompt's own tokens.
"""

from typing import Any

from helpers.errors import UsageError
from helpers.text.encoding import Encoder
from helpers.text.messages import check_text
from helpers.text.templates import Template
from helpers.text.token_ids import as_token_ids


class Joiner:
    """Joins continuations to one prompt. Either may be text or token ids, and the prompt may be messages."""

    def __init__(self, template: Template, prompt: Any, context_length: int) -> None:
        self._template, self._context_length = template, context_length
        self._encoder = Encoder(template.tokenizer)
        given_ids = as_token_ids(prompt)
        self._text_prompt = prompt if given_ids is None else None
        if given_ids is not None:
            self.prompt_ids = given_ids
        elif isinstance(prompt, str | list | tuple) and not prompt:
            self._text_prompt, self.prompt_ids = "", self._encoder.automatic_prefix()
        else:
            self.prompt_ids = template.encode(prompt, context_length)

    def join(self, continuation: Any) -> tuple[list[int], list[int]]:
        """Return the tokens that are only read, and the tokens that are scored after them."""
        given_ids = as_token_ids(continuation)
        whole = self._encode_whole(continuation) if given_ids is None else self.prompt_ids + given_ids
        num_shared = shared_length(self.prompt_ids, whole)
        context, targets = whole[:num_shared], whole[num_shared:]
        if not targets:
            raise UsageError("the continuation adds no token to the prompt; give some text to score.")
        context = context or [self._start_token()]
        length = len(context) + len(targets)
        if length - 1 > self._context_length:  # The last token is scored without being fed.
            raise self._too_long(f"{length} tokens")
        return context, targets

    def _encode_whole(self, continuation: Any) -> list[int]:
        if not isinstance(continuation, str):
            raise UsageError(f"the continuation is {continuation!r:.60}; pass a string, or a list of token ids.")
        check_text(continuation, "the continuation")
        if self._encoder.surely_exceeds(continuation, self._context_length):
            raise self._too_long(f"over {len(continuation):,} characters")
        if self._text_prompt is None:
            return self.prompt_ids + self._encoder.encode_inside(continuation)
        return self._template.encode_continued(self._text_prompt, continuation)

    def _start_token(self) -> int:
        """A text's first token needs a token before it. GPT-2 and Qwen add no BOS, and end each text with an EOS."""
        tokenizer = self._template.tokenizer
        token = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if token is None:
            raise UsageError("no token comes before the first one to score, and there is no BOS; give a longer prompt.")
        return token

    def _too_long(self, size: str) -> UsageError:
        return UsageError(
            f"the prompt and the continuation have {size}, and the context holds {self._context_length} tokens; "
            "shorten them, or score a long text in windows."
        )


def shared_length(first: list[int], second: list[int]) -> int:
    """Count the leading tokens that two lists have in common."""
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))
