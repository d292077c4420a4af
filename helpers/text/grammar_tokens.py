"""A tokenizer as llguidance needs it: the bytes of each token, and a way to encode text that the grammar forces."""

from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from llguidance import LLTokenizer, TokenizerWrapper
from llguidance.hf import from_tokenizer

from helpers.errors import UsageError
from helpers.text.formats import BRACKETED


class GrammarTokens(NamedTuple):
    tokenizer: LLTokenizer
    blank_ids: frozenset[int]
    """The tokens that hold nothing but whitespace."""


_BUILT: WeakKeyDictionary[Any, dict[object, GrammarTokens]] = WeakKeyDictionary()
_BUILDING = Lock()


def grammar_tokens(tokenizer: Any, vocab_size: int, end_ids: frozenset[int]) -> GrammarTokens:
    """Build llguidance's tree of the vocabulary once for each model, since that takes about a second."""
    ends = sorted(token for token in end_ids if token < vocab_size)
    if not ends:
        raise UsageError("This model has no end token, so a constrained reply could not end; set tokenizer.eos_token.")
    key = len(tokenizer), vocab_size, tuple(ends)
    with _BUILDING:
        built = _BUILT.setdefault(tokenizer, {})
        if key not in built:
            vocabulary = Vocabulary(tokenizer, vocab_size, ends)
            blank_ids = frozenset(token for token, text in enumerate(vocabulary.tokens) if text.isspace())
            built[key] = GrammarTokens(LLTokenizer(TokenizerWrapper(vocabulary)), blank_ids)
        return built[key]


class Vocabulary:
    """What `TokenizerWrapper` reads: one token for each of the model's logits, however many tokens the tokenizer has.

    llguidance can read a tokenizer without this class. But if a grammar forces the text "<|im_end|>", llguidance then
    forces the control token with that spelling, which ends the reply.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, vocab_size: int, end_ids: list[int]) -> None:
        size = max(vocab_size, max(tokenizer.get_vocab().values()) + 1)
        try:
            self._reader = from_tokenizer(tokenizer, n_vocab=size, eos_token=end_ids[0], slices=[])
        except ValueError as error:
            raise UsageError(
                f"llguidance can't read this tokenizer ({error}); leave out schema=, regex= and choices=, "
                "or use a model with a byte-level or SentencePiece tokenizer.json."
            ) from None
        self.eos_token_id = end_ids[0]
        self.tokens = [self._reader.decode_bytes([token]) for token in range(vocab_size)]
        self._not_text = {*end_ids, *filter(self._reader.is_special_token, range(size))}
        self._not_text |= {token for text, token in tokenizer.added_tokens_encoder.items() if BRACKETED.fullmatch(text)}
        self.special_token_ids = sorted(token for token in self._not_text if token < vocab_size)

    def __call__(self, text: bytes) -> list[int]:
        """Encode as the tokenizer does, unless that gives a control token, or its normalizer changes the text."""
        ids = self._reader.tokenize_bytes(text)
        if self._not_text.isdisjoint(ids) and self._reader.decode_bytes(ids) == text:
            return ids
        return [token for character in text.decode() for token in self._reader.greedy_tokenize(character)]
