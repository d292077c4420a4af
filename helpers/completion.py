"""The life of a reply: the options it starts from, its text while it grows, and the finished completion."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

from helpers.backends import Backend
from helpers.decoding.drafts import LookupDrafter, ModelDrafter
from helpers.decoding.request import Drafter, FinishReason, Request
from helpers.decoding.sampling import Sampling, request_seed
from helpers.errors import UsageError, require_count
from helpers.text.messages import Prompt
from helpers.text.streaming import ReplyText
from helpers.text.templates import Template

DEFAULT_MAX_NEW_TOKENS = 256


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """Without the end token. After a stop string, up to and including the token that completed it."""
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens were not computed again."""


@dataclass
class Reply:
    """Joins a request, which knows only token ids, to its text, which knows about stop strings."""

    request: Request
    reader: ReplyText

    def read(self, token: int) -> str:
        """Take a token from the loop, and return the text that is ready to show."""
        piece = "" if token in self.request.stop_ids else self.reader.add(token)
        if self.reader.stopped:
            self.request.finish_reason = "stop"
        return piece + self.reader.finish() if self.request.finish_reason else piece

    def completion(self) -> Completion:
        request = self.request
        assert request.finish_reason, "the reply is still being written"
        return Completion(self.reader.text, request.reply, request.finish_reason, len(request.prompt), request.reused)


class Options:
    """What the requests of one call have in common, checked once."""

    def __init__(
        self,
        backend: Backend,
        template: Template,
        stop: str | Sequence[str] | None = (),
        stop_ids: Iterable[int] | None = (),
        draft: Any = None,
        **sampling: Any,
    ) -> None:
        self.backend, self.template, self.sampling = backend, template, Sampling(**sampling)
        self.context_length = backend.context_length
        self.drafter = make_drafter(draft, backend, template.tokenizer)
        self.stops = _as_list(stop)
        if not all(isinstance(string, str) and string for string in self.stops):
            raise UsageError(f"stop is {stop!r}; pass strings that are not empty, and token ids as stop_ids.")
        extra_ids = _as_list(stop_ids)
        if not all(isinstance(token, Integral) for token in extra_ids):
            raise UsageError(f"stop_ids is {stop_ids!r}; pass token ids, and strings as stop.")
        self.stop_ids = backend.end_ids | template.stop_ids(self.stops) | set(extra_ids)

    def start(
        self, prompt: Prompt, max_new_tokens: int, seed: int | None, copies: Counter[tuple[int, ...]] | None = None
    ) -> Reply:
        """Encode a prompt. `copies` counts the prompts that share its seed, so that identical ones differ."""
        require_count("max_new_tokens", max_new_tokens)
        if seed is None:  # From torch's global generator, so that torch.manual_seed governs it.
            seed = 0 if self.sampling.greedy else int(torch.randint(2**62, ()))
        if not isinstance(seed, Integral):
            raise UsageError(f"seed is {seed!r}; pass a whole number, or None.")
        ids = self.template.encode(prompt)
        self._check_fit(ids)
        copies = Counter() if copies is None else copies
        request = Request(
            ids,
            min(max_new_tokens, self.context_length - len(ids)),
            self.stop_ids,
            self.sampling,
            request_seed(seed, ids, copies[tuple(ids)]),
            self.drafter,
        )
        copies[tuple(ids)] += 1
        return Reply(request, self.template.reply_text(prompt, ids, self.stops))

    def _check_fit(self, ids: list[int]) -> None:
        if not ids:
            raise UsageError("the prompt encodes to no tokens; give some text to continue.")
        if len(ids) >= self.context_length:
            raise UsageError(
                f"the prompt has {len(ids)} tokens, and the context holds {self.context_length} with the reply; "
                "shorten it, or use a model with a longer context."
            )
        if max(ids) >= self.backend.vocab_size:
            raise UsageError(
                f"the prompt holds token {max(ids)}, and the model knows only {self.backend.vocab_size}; "
                "use the model's own tokenizer, with no tokens added."
            )


def make_drafter(draft: Any, backend: Backend, tokenizer: Any) -> Drafter | None:
    """Turn the `draft` option into what guesses ahead for the model that has this backend and tokenizer."""
    if draft is None:
        return None
    if draft == "lookup":
        return LookupDrafter()
    if not hasattr(draft, "backend"):
        raise UsageError(f"draft is {draft!r:.60}; pass 'lookup', or a smaller model from helpers.load.")
    if draft.tokenizer is not tokenizer and draft.tokenizer.get_vocab() != tokenizer.get_vocab():
        raise UsageError("The draft model has another vocabulary; use a smaller one of the same family, or 'lookup'.")
    return ModelDrafter(draft.backend, backend.vocab_size)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
