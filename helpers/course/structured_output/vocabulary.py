"""The text that each token writes."""

from typing import Any


def token_texts(tokenizer: Any) -> list[str]:
    """Return each token's text, by id. A control token writes nothing, so its text is empty.

    This is exact for ASCII text and a byte-level tokenizer such as SmolLM2's. SentencePiece drops a leading space.
    """
    each_alone = [[token] for token in range(len(tokenizer))]
    return list(tokenizer.backend_tokenizer.decode_batch(each_alone, skip_special_tokens=True))
