"""The options of a call, checked once, and how they turn a prompt into a request."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch

from helpers.completion import Reply
from helpers.decoding.backend import Backend
from helpers.decoding.drafts import LookupDrafter, ModelDrafter
from helpers.decoding.request import Request
from helpers.decoding.sampling import Sampling, request_seed
from helpers.decoding.speculative import Drafter
from helpers.errors import UsageError, require_count
from helpers.text.messages import Prompt
from helpers.text.templates import Template
from helpers.text.token_ids import as_token_ids, check_token_ids

if TYPE_CHECKING:
    from helpers.constraints import Constraint

DEFAULT_MAX_NEW_TOKENS = 256
MAX_LOGPROBS = 1000
SAMPLING_OPTIONS = [option.name for option in fields(Sampling)]
OTHER_OPTIONS = ["stop", "stop_ids", "seed", "draft", "logprobs", "tools", "template_args"]
CONSTRAINTS = ["schema", "regex", "choices"]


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
        *,
        logprobs: int | None = None,
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
        schema: Any = None,
        regex: Any = None,
        choices: Iterable[str] | None = None,
        **sampling: Any,
    ) -> None:
        _refuse_unknown_options(sampling)
        self.backend = backend
        self.template = template = template.using(tools, template_args)
        self.num_logprobs = _check_logprobs(logprobs)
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
        constraints = {"schema": schema, "regex": regex, "choices": choices}
        self.constraint = self._compile(constraints, has_stops=bool(self.stops or extra_ids))

    def _compile(self, constraints: dict[str, Any], has_stops: bool) -> "Constraint | None":
        given = [name for name, value in constraints.items() if value is not None]
        if not given:
            return None
        if len(given) > 1:
            raise UsageError(f"A reply takes one constraint, and this call has {' and '.join(given)}; keep one.")
        (name,) = given
        if has_stops:
            raise UsageError(f"A stop could end a reply before it fits the {name}; leave out stop= and stop_ids=.")
        from helpers.constraints import Constraint  # llguidance is imported only when it is needed.

        return Constraint(name, constraints[name], self.template.tokenizer, self.backend.vocab_size, self.stop_ids)

    def encode(self, prompt: Prompt) -> list[int]:
        """Encode a prompt, and check that the model can continue it."""
        given_ids = as_token_ids(prompt)
        ids = self.template.encode(prompt, self.context_length) if given_ids is None else given_ids
        if not ids:
            raise UsageError("the prompt encodes to no tokens; give some text to continue.")
        if len(ids) >= self.context_length:
            raise UsageError(
                f"the prompt has {len(ids)} tokens, and the context holds {self.context_length} with the reply; "
                "shorten it, or use a model with a longer context."
            )
        check_token_ids(ids, self.backend.vocab_size, "the prompt")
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
        request.num_logprobs = self.num_logprobs
        text_prompt = prompt if as_token_ids(prompt) is None else ""  # Token ids are continued as a string is.
        if self.constraint:
            request.token_mask = self.constraint.new_mask(self.template.preamble(text_prompt, ids)).allowed
        reader = self.template.reply_text(text_prompt, ids, self.stops, constrained=self.constraint is not None)
        return Reply(request, reader, self.drafter)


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


def _check_logprobs(logprobs: int | None) -> int | None:
    if logprobs is None:
        return None
    if isinstance(logprobs, bool) or not isinstance(logprobs, Integral) or not 0 <= logprobs <= MAX_LOGPROBS:
        raise UsageError(
            f"logprobs is {logprobs!r}; pass how many of the best tokens to list at each step, up to {MAX_LOGPROBS}. "
            "With 0, you get the chosen token's logprob alone."
        )
    return int(logprobs)


def _refuse_unknown_options(names: Iterable[str]) -> None:
    known = ["max_new_tokens", *SAMPLING_OPTIONS, *OTHER_OPTIONS, *CONSTRAINTS]
    for name in names:
        if name not in SAMPLING_OPTIONS:
            guesses = get_close_matches(name, known, n=1, cutoff=0.75)
            cure = f"did you mean {guesses[0]}?" if guesses else f"the options are {', '.join(known)}."
            raise UsageError(f"This call has no option {name}; {cure}")


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
