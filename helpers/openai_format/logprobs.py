"""Logprobs in OpenAI's two shapes: an entry for each token in a chat, and four parallel lists in a completion."""

from collections.abc import Sequence
from typing import Any

from helpers.decoding.logprobs import Sample
from helpers.text.streaming import UNFINISHED, Detokenizer

LOWEST_LOGPROB = -9999.0
"""What OpenAI writes for an impossible token, since JSON has no infinity."""


class Speller:
    """Gives the text of single tokens. A reply may list each token many times, so each is decoded once."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._texts: dict[int, str] = {}

    def __call__(self, token_id: int) -> str:
        if token_id not in self._texts:
            word = self.tokenizer.convert_tokens_to_ids("a")  # Some tokenizers drop the space that starts a text.
            before, after = self.tokenizer.decode([[word], [word, token_id]], clean_up_tokenization_spaces=False)
            self._texts[token_id] = after.removeprefix(before)
        return self._texts[token_id]


def finite(logprob: float) -> float:
    return max(logprob, LOWEST_LOGPROB)


def finite_logprobs(samples: Sequence[Sample]) -> list[tuple[int, float, dict[int, float]]]:
    """Return each token's id, its logprob, and the logprobs of the best tokens by id, in a form that JSON can hold."""
    return [
        (token_id, finite(logprob), {best: finite(value) for best, value in (top or {}).items()})
        for token_id, logprob, top in samples
        if logprob is not None
    ]


def chat_logprobs(samples: Sequence[Sample], spell: Speller) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        text = spell(token_id)
        is_whole = UNFINISHED not in text  # Decoding loses the bytes of a part of a character.
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if is_whole else None}

    content = [
        entry(token_id, logprob) | {"top_logprobs": [entry(*best) for best in top.items()]}
        for token_id, logprob, top in finite_logprobs(samples)
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """Follows one completion, since each token's offset counts the text of all the tokens before it."""

    def __init__(self, spell: Speller, context: Sequence[int], echoed: str) -> None:
        """`context` is the prompt that the first token follows. If the prompt is `echoed`, it has no context."""
        self._spell, self._echoed = spell, echoed
        self._detokenizer = Detokenizer(spell.tokenizer, context)
        self._offset = 0

    def add(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """A prompt's first token follows nothing, so it has no logprob."""
        return {
            "tokens": [self._spell(sample.token_id) for sample in samples],
            "token_logprobs": [None if sample.logprob is None else finite(sample.logprob) for sample in samples],
            "top_logprobs": [self._top_by_text(sample) for sample in samples],
            "text_offset": [self._advance(sample.token_id) for sample in samples],
        }

    def _top_by_text(self, sample: Sample) -> dict[str, float] | None:
        if sample.logprob is None:
            return None
        by_id = (sample.top or {}) | {sample.token_id: sample.logprob}
        by_text: dict[str, float] = {}
        for token_id, logprob in by_id.items():  # Of two tokens with one text, the first is the likelier.
            by_text.setdefault(self._spell(token_id), finite(logprob))
        return by_text

    def _advance(self, token_id: int) -> int:
        """Return where this token's text starts. A special token has text only where the prompt has spelt it."""
        start = self._offset
        text = self._detokenizer.add(token_id)
        if not text and self._echoed.startswith(self._spell(token_id), start):
            text = self._spell(token_id)
        self._offset += len(text)
        return start
