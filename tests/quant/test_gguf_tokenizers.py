"""The tokenizers in GGUF files, against llama.cpp's."""

import json

import pytest
from transformers import Qwen2Config

import helpers
from helpers.course.tiny import chatml_tokenizer
from helpers.loading.tokenizer import load_saved_tokenizer, load_tokenizer
from helpers.text.control import encode_as_text
from tests.quant.gguf_support import FILES, MODELS, VOCABULARIES, rewrite

EXPECTED = json.loads((FILES / "tokens.json").read_text(encoding="utf-8"))
TEXTS = EXPECTED["texts"]


def tokenizer_with(name, tmp_path, metadata):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    return load_tokenizer(str(rewrite(VOCABULARIES / f"{name}.gguf", tmp_path / "changed.gguf", metadata)))


@pytest.mark.parametrize("name", EXPECTED["ids"])
def test_text_gets_the_ids_that_llama_cpp_gives_it_also_after_saving(name, tmp_path):
    tokenizer = load_tokenizer(str(VOCABULARIES / f"{name}.gguf"))
    tokenizer.save_pretrained(tmp_path)
    Qwen2Config().save_pretrained(tmp_path)  # As in a package.
    for one in (tokenizer, load_saved_tokenizer(str(tmp_path))):
        assert [one.encode(text) for text in TEXTS] == EXPECTED["ids"][name]
        for text in [*TEXTS[:4], TEXTS[5], "<think>" if name == "qwen2" else "a"]:
            assert one.decode(one.encode(text), skip_special_tokens=True) == text
        assert not set(encode_as_text(one, "<|im_end|><s>")) & set(one.added_tokens_decoder)
        assert not any(token.startswith("[PAD") for token in one.get_vocab())


def test_the_texts_tell_the_kinds_of_tokenizer_apart():
    distinct = {str(ids) for ids in EXPECTED["ids"].values()}
    assert len(distinct) == len(EXPECTED["ids"]) - 1  # dbrx and smaug-bpe are the same.


def test_the_file_decides_on_bos_and_accents(tmp_path):
    with_bos = tokenizer_with("qwen2", tmp_path, {"add_bos_token": True})
    assert with_bos.encode("e\u0301") == [with_bos.bos_token_id, *with_bos.encode("é", add_special_tokens=False)]
    without = tokenizer_with("llama", tmp_path, {"add_bos_token": False})
    assert without.encode(TEXTS[0]) == EXPECTED["ids"]["llama"][0][1:]


def test_a_vocabulary_without_scores_merges_in_its_own_order(tmp_path):
    tokenizer = tokenizer_with("llama", tmp_path, {"scores": [-1000.0] * 400})
    assert [tokenizer.encode(text) for text in TEXTS] == EXPECTED["ids"]["llama"]


def test_an_ordinary_token_named_for_padding_stays_ordinary(tmp_path):
    tokenizer = tokenizer_with("qwen2", tmp_path, {"padding_token_id": 0, "unknown_token_id": 99999})
    assert tokenizer.decode([0], skip_special_tokens=True) == "!"


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"pre": None}, "doesn't say how"),
        ({"pre": "falcon"}, "pre-tokenizer 'falcon'"),
        ({"model": "t5"}, "kind 't5'"),
        ({"merges": ["not there"]}, "can't be read"),
    ],
)
def test_a_tokenizer_that_would_be_wrong_is_refused(tmp_path, metadata, words):
    with pytest.raises(helpers.UsageError, match=f"{words}.*pass tokenizer="):
        tokenizer_with("qwen2", tmp_path, metadata)


def test_a_file_with_no_tokenizer_takes_another(tmp_path):
    file = rewrite(MODELS / "qwen2.gguf", tmp_path / "model.gguf", {"tokenizer.ggml.tokens": None})
    with pytest.raises(helpers.UsageError, match=r"holds no tokenizer; pass tokenizer="):
        helpers.load(file)
    tokenizer = chatml_tokenizer()
    assert helpers.load(file, tokenizer=tokenizer).tokenizer is tokenizer
