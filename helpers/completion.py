"""The life of a reply: the options that it starts from, its text while it grows, and the finished completion."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import torch

from helpers.decoding.backend import Backend
from helpers.decoding.drafts import LookupDrafter, ModelDrafter
from helpers.decoding.request import FinishReason, Request
from helpers.decoding.sampling import Sampling, request_seed
from helpers.decoding.speculative import Drafter
from helpers.errors import UsageError, require_count
from helpers.text.messages import Prompt
from helpers.text.streaming import ReplyText
from helpers.text.templates import Template

DEFAULT_MAX_NEW_TOKENS = 256
SAMPLING_OPTIONS = [option.name for option in fields(Sampling)]


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """Without the end token. After a stop string, up to and including the token that completed it."""
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int = field(compare=False)
    """How many of the prompt's tokens were not computed again. It depends on earlier calls, so `==` ignores it."""


class Reply:
    """Joins a request, which knows only token ids, to its text, which knows about stop strings."""

    def __init__(self, request: Request, reader: ReplyText, drafter: Drafter | None = None) -> None:
        self.request = request
        self.drafter = drafter
        self._reader = reader
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None

    def __repr__(self) -> str:
        return f"Reply(text={self.text!r}, finish_reason={self.finish_reason!r})"

    @property
    def text(self) -> str:
        return self._reader.text

    @property
    def error(self) -> Exception | None:
        """What went wrong, if `finish_reason` is "error"."""
        return self.request.error

    def read(self, tokens: Sequence[int]) -> str:
        """Take one step's tokens, and return the text that is ready to show. Tokens after a stop string are dropped."""
        piece = ""
        end_token = None
        for token in tokens:
            if token in self.request.stop_ids:
                end_token = token
            elif not self._reader.stopped:
                self.token_ids.append(token)
                piece += self._reader.add(token)
        finish_reason = "stop" if self._reader.stopped else self.request.finish_reason
        if finish_reason:
            piece += self._reader.finish(end_token)
            self.finish_reason = finish_reason
        return piece

    def completion(self) -> Completion:
        """Return the finished reply, or raise the error that ended it."""
        if self.error:
            raise self.error
        if self.finish_reason is None:
            raise UsageError("This reply is still being written; call the engine's step() until it has finished.")
        request = self.request
        return Completion(self.text, self.token_ids, self.finish_reason, len(request.prompt), request.num_reused)


class Options:
    """What the requests of one call have in common, checked once."""

    def __init__(
        self,
        backend: Backend,
        template: Template,
        /,
        stop: str | Sequence[str] | None = (),
        stop_ids: Iterable[int] | None = (),
        draft: Any = None,
        **sampling: Any,
    ) -> None:
        _refuse_unknown_options(sampling)
        self.backend = backend
        self.template = template
        self.sampling = Sampling(**sampling)
        self.context_length = backend.context_length
        self.drafter = make_drafter(draft, backend, template.tokenizer)
        self.stops = _as_list(stop)
        if not all(isinstance(string, str) and string for string in self.stops):
            raise UsageError(f"stop is {stop!r}; pass strings that are not empty, and token ids as stop_ids.")
        extra_ids = _as_list(stop_ids)
        if not all(isinstance(token, Integral) for token in extra_ids):
            raise UsageError(f"stop_ids is {stop_ids!r}; pass token ids, and strings as stop.")
        self.stop_ids = backend.end_ids | template.stop_ids(self.stops) | set(extra_ids)

    def encode(self, prompt: Prompt) -> list[int]:
        """Encode a prompt, and check that the model can continue it."""
        ids = self.template.encode(prompt, self.context_length)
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
        return ids

    def start(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        seed: int | None,
        count_copies: Callable[[list[int]], int] = lambda ids: 0,
    ) -> Reply:
        """Prepare the reply to one prompt.

        `count_copies` says how many earlier prompts have these ids and this seed. The count gives each copy of a
        prompt another sample.
        """
        require_count("max_new_tokens", max_new_tokens)
        if seed is None:  # From torch's global generator, so that torch.manual_seed governs it.
            seed = 0 if self.sampling.greedy else int(torch.randint(2**62, ()))
        if not isinstance(seed, Integral):
            raise UsageError(f"seed is {seed!r}; pass a whole number, or None.")
        ids = self.encode(prompt)
        max_new_tokens = min(max_new_tokens, self.context_length - len(ids))
        request = Request(ids, max_new_tokens, self.stop_ids, self.sampling, request_seed(seed, ids, count_copies(ids)))
        return Reply(request, self.template.reply_text(prompt, ids, self.stops), self.drafter)


def make_drafter(draft: Any, backend: Backend, tokenizer: Any) -> Drafter | None:
    """Turn the `draft` option into a drafter for the model that has this backend and tokenizer."""
    if draft is None:
        return None
    if draft == "lookup":
        return LookupDrafter()
    if not hasattr(draft, "backend"):
        raise UsageError(f"draft is {draft!r:.60}; pass 'lookup', or a smaller model from helpers.load.")
    if draft.tokenizer is not tokenizer and draft.tokenizer.get_vocab() != tokenizer.get_vocab():
        raise UsageError("The draft model has another vocabulary; use a smaller one of the same family, or 'lookup'.")
    return ModelDrafter(draft.backend, backend.vocab_size)


def _refuse_unknown_options(names: Iterable[str]) -> None:
    known = ["max_new_tokens", *SAMPLING_OPTIONS, "stop", "stop_ids", "seed", "draft"]
    for name in names:
        if name not in SAMPLING_OPTIONS:
            guesses = get_close_matches(name, known, n=1, cutoff=0.75)
            cure = f"did you mean {guesses[0]}?" if guesses else f"the options are {', '.join(known)}."
            raise UsageError(f"This call has no option {name}; {cure}")


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
