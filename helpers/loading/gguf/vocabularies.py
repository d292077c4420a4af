"""The two kinds of vocabulary in GGUF files, as tokenizers that know nothing yet of special tokens.

transformers can build these too, but the result depends on its version, and splits the text of some models wrongly.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.tokenization_utils_base import generate_merges

SPACE = "▁"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
"""The values of `token_type`."""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
LLAMA3 = rf"{_WORD}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
QWEN2 = rf"{_WORD}|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
GPT4O = rf"(?:{_CASED_WORD}){_CONTRACTION}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


class Splitting(NamedTuple):
    """What a file leaves out about a byte-level vocabulary. It stores only a name, as `tokenizer.ggml.pre`."""

    patterns: list[str]
    """They cut the text into words, one pattern after the other. No merge crosses a cut."""
    ignores_merges: bool = False
    """Whether a word that is in the vocabulary becomes one token, even if no merges lead there."""
    adds_bos: bool = False
    composes_accents: bool = False


SPLITTINGS = {
    "gpt-2": Splitting([GPT2]),
    "smollm": Splitting([r"\p{N}", GPT2]),
    "gpt-4o": Splitting([GPT4O]),  # Phi-4-mini
    **dict.fromkeys(["dbrx", "smaug-bpe"], Splitting([LLAMA3])),  # Phi-4 and SmolLM3
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], Splitting([LLAMA3], ignores_merges=True, adds_bos=True)),
    **dict.fromkeys(["tekken", "pixtral"], Splitting([TEKKEN], ignores_merges=True, adds_bos=True)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], Splitting([QWEN2], composes_accents=True)),
}


def byte_level(vocab: dict[str, int], stored: Mapping[str, Any]) -> Tokenizer:
    """`stored` is the metadata under "tokenizer.ggml."."""
    splitting = SPLITTINGS[stored["pre"]]
    merges = [tuple(merge.split(" ")) for merge in stored["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=splitting.ignores_merges))
    if stored.get("normalizer.nfc", splitting.composes_accents):
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(vocab: dict[str, int], stored: Mapping[str, Any]) -> Tokenizer:
    """The file has no merges. Any two tokens may merge into a third, and the one with the best score is made first."""
    scores, types = stored["scores"], stored["token_type"]
    if len(set(scores)) == 1:  # A vocabulary from tokenizer.json has no scores, and is in the order of its merges.
        scores = [-index for index in range(len(scores))]
    mergeable = {token: scores[index] for token, index in vocab.items() if types[index] == NORMAL}
    unknown = next((token for token, index in vocab.items() if types[index] == UNKNOWN), None)
    merges = generate_merges(vocab, mergeable)
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))

    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if stored.get("add_space_prefix", True):
        encoding.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer
