"""The life of a reply: its text while it grows, the pieces that a stream yields, and the finished completion."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from helpers.decoding.logprobs import Sample
from helpers.decoding.request import FinishReason, Request
from helpers.decoding.speculative import Drafter
from helpers.errors import UsageError
from helpers.text.streaming import ReplyText


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """Without the end token. After a stop string, up to and including the token that completed it."""
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int = field(compare=False)
    """How many of the prompt's tokens were not computed again. It depends on earlier calls, so `==` ignores it."""
    logprobs: list[Sample] | None = field(default=None, compare=False)
    """One for each of `token_ids`, if the call asked. Rounding depends on the batch, so `==` ignores them."""
    reasoning: str | None = None
    """What the model wrote before its answer, if it reasons."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """Each is {"name", "arguments"}. A call that is malformed or cut off stays in `text`."""
    prompt_logprobs: list[Sample] | None = field(default=None, compare=False)
    """One for each token of the prompt after the first, if the call asked."""
    end_token: Sample | None = field(default=None, compare=False)
    """The stop id that ended the reply, if one did. It has a logprob if the call asked for `logprobs`."""


class Piece(str):
    """What a stream yields: new text of the answer, with whatever else is new since the piece before."""

    reasoning: str
    tool_calls: list[dict[str, Any]]
    logprobs: list[Sample]

    def __new__(
        cls,
        text: str = "",
        reasoning: str = "",
        tool_calls: Sequence[dict[str, Any]] = (),
        logprobs: Sequence[Sample] = (),
    ) -> Self:
        piece = super().__new__(cls, text)
        piece.reasoning, piece.tool_calls, piece.logprobs = reasoning, list(tool_calls), list(logprobs)
        return piece

    @property
    def has_news(self) -> bool:
        return bool(self or self.reasoning or self.tool_calls or self.logprobs)


class Reply:
    """Joins a request, which knows only token ids, to its text, which knows about stop strings."""

    def __init__(self, request: Request, reader: ReplyText, drafter: Drafter | None = None) -> None:
        self.request = request
        self.drafter = drafter
        self._reader = reader
        self.token_ids: list[int] = []
        self.logprobs: list[Sample] = []
        self.end_token: Sample | None = None
        self.finish_reason: FinishReason | None = None

    def __repr__(self) -> str:
        return f"Reply(text={self.text!r}, finish_reason={self.finish_reason!r})"

    @property
    def text(self) -> str:
        return self._reader.text

    @property
    def reasoning(self) -> str | None:
        return "".join(self._reader.reasoning) or None

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return list(self._reader.tool_calls)

    @property
    def prompt_logprobs(self) -> list[Sample] | None:
        """None unless the call asked. The list is complete once the reply has its first token."""
        return None if self.request.num_prompt_logprobs is None else self.request.prompt_logprobs

    @property
    def error(self) -> Exception | None:
        """What went wrong, if `finish_reason` is "error"."""
        return self.request.error

    def read(self, samples: Sequence[Sample]) -> Piece:
        """Take one step's tokens, and return what is ready to show. Tokens after a stop string are dropped."""
        piece = ""
        logprobs = []
        reasoning, calls = self._reader.reasoning, self._reader.tool_calls
        num_pieces, num_calls = len(reasoning), len(calls)
        for sample in samples:
            token = sample.token_id
            if self._reader.stopped:
                break
            if token in self.request.stop_ids:
                self.end_token = sample
            else:
                self.token_ids.append(token)
                piece += self._reader.add(token)
                if sample.logprob is not None:
                    logprobs.append(sample)
        self.logprobs += logprobs
        if self._reader.stopped or self.request.finish_reason:
            piece += self._reader.finish(self.end_token.token_id if self.end_token else None)
            self.finish_reason = "stop" if self._reader.stopped else self.request.finish_reason
        return Piece(piece, "".join(reasoning[num_pieces:]), calls[num_calls:], logprobs)

    def fail(self, error: Exception) -> None:
        self.request.error = self.request.error or error
        self.finish_reason = "error"

    def completion(self) -> Completion:
        """Return the finished reply, or raise the error that ended it."""
        if self.error:
            raise self.error
        if self.finish_reason is None:
            raise UsageError("This reply is still being written; call the engine's step() until it has finished.")
        request = self.request
        logprobs = None if request.num_logprobs is None else self.logprobs
        return Completion(
            self.text,
            self.token_ids,
            self.finish_reason,
            len(request.prompt),
            request.num_reused,
            logprobs,
            self.reasoning,
            self.tool_calls,
            self.prompt_logprobs,
            self.end_token,
        )
