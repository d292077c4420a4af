"""The body of OpenAI's response to one request, or the chunks of its stream."""

import time
from collections.abc import Sequence

from helpers.completion import Completion, Piece, Reply
from helpers.openai_format.choices import ChatChoice, Json, TextChoice
from helpers.openai_format.logprobs import Speller
from helpers.openai_format.requests import Order


class ResponseWriter:
    """`replies` has `order.n` replies for each prompt in turn. A writer makes either one body or one stream."""

    def __init__(self, order: Order, replies: Sequence[Reply], spell: Speller, model: str, request_id: str) -> None:
        self._order, self._replies = order, replies
        prefix = "chatcmpl" if order.chat else "cmpl"
        self._header = {"id": f"{prefix}-{request_id}", "created": int(time.time()), "model": model}
        self._has_begun = False
        self._choices: list[ChatChoice | TextChoice] = []
        for index, reply in enumerate(replies):
            has_logprobs = reply.request.num_logprobs is not None
            if order.chat:
                self._choices.append(ChatChoice(spell, f"{request_id} {index}", has_logprobs))
            else:
                prompt = order.prompts[index // order.n]
                self._choices.append(TextChoice(spell, order, prompt, reply.request.prompt, has_logprobs))

    def whole(self) -> Json:
        """Write the response once every reply has finished."""
        completions = [reply.completion() for reply in self._replies]
        pairs = enumerate(zip(self._choices, completions, strict=True))
        choices = [{"index": index, **choice.whole(completion)} for index, (choice, completion) in pairs]
        kind = "chat.completion" if self._order.chat else "text_completion"
        return {**self._header, "object": kind, "choices": choices, "usage": self._usage(completions)}

    def chunks(self, index: int, piece: Piece, finish_reason: str | None) -> list[Json]:
        """Write what one step has added to one reply.

        A chat's roles go out with its first piece and no sooner, since benchmarks time the first chunk. They go out
        for every choice in order, which the `openai` client needs to put a stream together.
        """
        if not (piece.has_news or finish_reason):
            return []
        choices = []
        if self._order.chat and not self._has_begun:
            opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            choices = [{"index": each, **opening} for each in range(len(self._choices))]
        self._has_begun = True
        choices.append({"index": index, **self._choices[index].delta(self._replies[index], piece, finish_reason)})
        return [self._chunk([choice]) for choice in choices]

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage([reply.completion() for reply in self._replies])}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._order.chat else "text_completion"
        return {**self._header, "object": kind, "choices": choices}

    def _usage(self, completions: list[Completion]) -> Json:
        """A prompt counts once, however many replies it has."""
        first_replies = completions[:: self._order.n]
        prompt_tokens = sum(completion.prompt_tokens for completion in first_replies)
        cached_tokens = sum(completion.cached_tokens for completion in first_replies)
        reply_tokens = 0 if self._order.echo_only else sum(len(completion.token_ids) for completion in completions)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": reply_tokens,
            "total_tokens": prompt_tokens + reply_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
