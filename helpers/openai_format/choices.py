"""One reply as an OpenAI *choice*: whole, or a piece at a time for a stream."""

import hashlib
import json
from typing import Any

from helpers.completion import Completion, Piece, Reply
from helpers.decoding.logprobs import Sample
from helpers.openai_format.logprobs import Speller, TextLogprobs, chat_logprobs
from helpers.openai_format.requests import Order

Json = dict[str, Any]
CALL_ID_LENGTH = 9  # A client sends the id back, and Mistral's templates refuse any other length.


class ChatChoice:
    def __init__(self, spell: Speller, name: str, has_logprobs: bool) -> None:
        """`name` differs from every other choice's, so that the ids of tool calls differ too."""
        self._spell, self._name, self._has_logprobs = spell, name, has_logprobs
        self._num_calls = 0

    def whole(self, completion: Completion) -> Json:
        piece = _as_one_piece(completion)
        message = {"role": "assistant", "content": None if piece.tool_calls else "", "refusal": None}
        message |= self._parts(piece)
        return {"message": message, **self._ending(piece, completion.finish_reason)}

    def delta(self, reply: Reply, piece: Piece, finish_reason: str | None) -> Json:
        first_call = self._num_calls
        delta = self._parts(piece)
        for index, call in enumerate(delta.get("tool_calls", []), first_call):
            call["index"] = index
        return {"delta": delta, **self._ending(piece, finish_reason)}

    def _parts(self, piece: Piece) -> Json:
        parts: Json = {"content": str(piece)} if piece else {}
        if piece.reasoning:  # OpenAI has no such field. vLLM uses the first name, and SGLang and llama.cpp the second.
            parts["reasoning"] = parts["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            parts["tool_calls"] = [self._next_call(call) for call in piece.tool_calls]
        return parts

    def _next_call(self, call: Json) -> Json:
        self._num_calls += 1
        call_id = hashlib.sha256(f"{self._name} {self._num_calls}".encode()).hexdigest()[:CALL_ID_LENGTH]
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        return {"id": call_id, "type": "function", "function": function}

    def _ending(self, piece: Piece, finish_reason: str | None) -> Json:
        logprobs = chat_logprobs(piece.logprobs, self._spell) if self._has_logprobs else None
        if finish_reason == "stop" and self._num_calls:
            finish_reason = "tool_calls"
        return {"logprobs": logprobs, "finish_reason": finish_reason}


class TextChoice:
    def __init__(self, spell: Speller, order: Order, prompt: Any, prompt_ids: list[int], has_logprobs: bool) -> None:
        self._order, self._prompt_ids = order, prompt_ids
        self._echo: str | None = None  # The prompt's text, until it has been sent.
        if order.echo:
            is_text = isinstance(prompt, str)
            self._echo = prompt if is_text else spell.tokenizer.decode(prompt_ids, clean_up_tokenization_spaces=False)
        context = [] if order.echo else prompt_ids
        self._logprobs = TextLogprobs(spell, context, self._echo or "") if has_logprobs else None

    def whole(self, completion: Completion) -> Json:
        return self.delta(completion, _as_one_piece(completion), completion.finish_reason)

    def delta(self, reply: Reply | Completion, piece: Piece, finish_reason: str | None) -> Json:
        text, samples = str(piece), piece.logprobs
        if self._order.echo_only:
            text, samples, finish_reason = "", [], "length"
        elif self._order.echo and finish_reason and reply.end_token:
            samples = [*samples, reply.end_token]  # lm-eval drops the last entry, whichever token it is.
        if self._echo is not None:
            text = self._echo + text
            samples = [Sample(self._prompt_ids[0]), *(reply.prompt_logprobs or []), *samples]
            self._echo = None
        logprobs = self._logprobs.add(samples) if self._logprobs else None
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}


def _as_one_piece(completion: Completion) -> Piece:
    return Piece(completion.text, completion.reasoning or "", completion.tool_calls, completion.logprobs or [])
