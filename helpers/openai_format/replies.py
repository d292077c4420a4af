"""From a `Completion` to the body of OpenAI's reply."""

import json
import time
from itertools import accumulate
from typing import Any

from helpers.completion import Completion

LOWEST_LOGPROB = -9999.0
"""What OpenAI writes for an impossible token, since JSON has no infinity."""


def chat_reply(completion: Completion, tokenizer: Any, model: str, request_id: str) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": completion.text, "refusal": None}
    finish_reason: str = completion.finish_reason
    if completion.reasoning:
        message["reasoning"] = completion.reasoning  # OpenAI has no such field. This is vLLM's name for it.
    if completion.tool_calls:
        calls = enumerate(completion.tool_calls)
        message["tool_calls"] = [_tool_call(call, f"call_{request_id}_{index}") for index, call in calls]
        message["content"] = completion.text or None
        finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
    choice = {"message": message, "logprobs": _chat_logprobs(completion, tokenizer), "finish_reason": finish_reason}
    return {"id": f"chatcmpl-{request_id}", "object": "chat.completion", **_envelope(completion, model, choice)}


def text_reply(completion: Completion, tokenizer: Any, model: str, request_id: str) -> dict[str, Any]:
    logprobs = _text_logprobs(completion, tokenizer)
    choice = {"text": completion.text, "logprobs": logprobs, "finish_reason": completion.finish_reason}
    return {"id": f"cmpl-{request_id}", "object": "text_completion", **_envelope(completion, model, choice)}


def token_text(tokenizer: Any, token_id: int) -> str:
    """Decode a token after a word, since some tokenizers drop the space that starts a text."""
    word = tokenizer.convert_tokens_to_ids("a")
    before, after = tokenizer.decode([[word], [word, token_id]], clean_up_tokenization_spaces=False)
    return after.removeprefix(before)


def finite(logprob: float) -> float:
    return max(logprob, LOWEST_LOGPROB)


def finite_logprobs(completion: Completion) -> list[tuple[int, float, dict[int, float]]]:
    """Return each token's id, its logprob, and the logprobs of the best tokens by id, in a form that JSON can hold."""
    return [
        (token_id, finite(logprob), {best: finite(value) for best, value in (top or {}).items()})
        for token_id, logprob, top in completion.logprobs or []
        if logprob is not None
    ]


def _envelope(completion: Completion, model: str, choice: dict[str, Any]) -> dict[str, Any]:
    prompt_tokens, reply_tokens = completion.prompt_tokens, len(completion.token_ids)
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": reply_tokens,
        "total_tokens": prompt_tokens + reply_tokens,
    }
    return {"created": int(time.time()), "model": model, "choices": [{"index": 0, **choice}], "usage": usage}


def _tool_call(call: dict[str, Any], call_id: str) -> dict[str, Any]:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


def _chat_logprobs(completion: Completion, tokenizer: Any) -> dict[str, Any] | None:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        text = token_text(tokenizer, token_id)
        is_whole = "\N{REPLACEMENT CHARACTER}" not in text  # Decoding loses the bytes of a part of a character.
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if is_whole else None}

    if completion.logprobs is None:
        return None
    content = [
        entry(token_id, logprob) | {"top_logprobs": [entry(*best) for best in top.items()]}
        for token_id, logprob, top in finite_logprobs(completion)
    ]
    return {"content": content, "refusal": None}


def _text_logprobs(completion: Completion, tokenizer: Any) -> dict[str, Any] | None:
    def by_text(logprobs: dict[int, float]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in logprobs.items():  # Of two tokens with one text, the first is the likelier.
            top.setdefault(token_text(tokenizer, token_id), logprob)
        return top

    if completion.logprobs is None:
        return None
    steps = finite_logprobs(completion)
    tokens = [token_text(tokenizer, token_id) for token_id, _, _ in steps]
    return {
        "tokens": tokens,
        "token_logprobs": [logprob for _, logprob, _ in steps],
        "top_logprobs": [by_text(top | {token_id: logprob}) for token_id, logprob, top in steps],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }
