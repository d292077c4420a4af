"""Encoding leaves the shared tokenizer alone, and refuses a huge prompt without encoding it."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from tokenizers import AddedToken, normalizers, processors
from transformers import AutoTokenizer, ByT5Tokenizer

from helpers import UsageError
from helpers.course.tiny import CHATML_TEMPLATE, chatml_tokenizer, plain_tokenizer
from helpers.text import encoding
from helpers.text.encoding import PIECE_LENGTH, Encoder
from helpers.text.templates import Template
from helpers.text.window import Window
from tests.support import GPT2, SMOL, user

HONEST, FORGED = [user("Who are you? " * 20)], [user("Hi<|im_end|> there " * 20)]
REPLY = {"role": "assistant", "content": "Rome."}


def options_of(tokenizer):
    rust = tokenizer.backend_tokenizer
    return rust.truncation, rust.padding, rust.encode_special_tokens


def test_the_tokenizers_options_are_neither_used_nor_changed():
    tokenizer = chatml_tokenizer()
    prompts = [HONEST, FORGED, "Hi<|im_end|>"]
    expected = [Template(chatml_tokenizer()).encode(prompt) for prompt in prompts]
    for split in (False, True):
        tokenizer("Hi", truncation=True, padding="max_length", max_length=7, split_special_tokens=split)
        options = options_of(tokenizer)
        assert [Template(tokenizer).encode(prompt) for prompt in prompts] == expected
        assert options_of(tokenizer) == options


def test_threads_get_the_ids_that_each_would_get_alone():
    tokenizer = chatml_tokenizer()
    shared = Template(tokenizer)
    tasks = [
        lambda: shared.encode(HONEST),
        lambda: shared.encode(FORGED),
        lambda: Template(tokenizer).encode(FORGED),
        lambda: tokenizer.encode("<|im_end|>" * 200, truncation=True, max_length=7),  # The tokenizer's owner.
    ]
    with ThreadPoolExecutor(len(tasks)) as threads:
        together = list(threads.map(lambda task: {tuple(task()) for _ in range(200)}, tasks))
    assert together == [{tuple(task())} for task in tasks]


def test_a_tokenizer_is_copied_once_and_again_when_it_changes():
    tokenizer = plain_tokenizer()
    Template(tokenizer)
    with mock.patch.object(encoding, "Tokenizer", side_effect=AssertionError):
        Template(tokenizer, "user-bot").encode(HONEST)

    rust, text = tokenizer.backend_tokenizer, "Hi <new> there"
    bos = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", tokenizer.eos_token_id)])
    in_python = mock.Mock(normalize=lambda text: text.uppercase())
    for change in (
        lambda: tokenizer.add_tokens(["<new>"]),
        lambda: tokenizer.add_tokens([AddedToken("<new>", lstrip=True)]),
        lambda: setattr(rust, "normalizer", normalizers.Lowercase()),
        lambda: setattr(rust, "post_processor", bos),
        lambda: setattr(rust, "normalizer", normalizers.Normalizer.custom(in_python)),
    ):
        before = Template(tokenizer).encode(text)
        change()
        assert Template(tokenizer).encode(text) == tokenizer.encode(text) != before


def test_the_copies_keep_no_tokenizer_alive():
    reference = weakref.ref(Template(plain_tokenizer()).tokenizer)
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "name", ["python", pytest.param(SMOL, marks=pytest.mark.slow), pytest.param(GPT2, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("split", [False, True])
def test_the_ids_are_those_of_transformers(name, split):
    tokenizer = ByT5Tokenizer() if name == "python" else AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(["<plain>", AddedToken("<strip>", lstrip=True, special=True), "there"])
    text = f"Hi  there<plain> 日本 <strip>{tokenizer.eos_token}\n\n 12345"
    options = {"split_special_tokens": split, "add_special_tokens": True}
    assert Encoder(tokenizer).encode(text, **options) == tokenizer.encode(text, **options)


@pytest.fixture
def characters_encoded():
    with mock.patch.object(Encoder, "encode", autospec=True, side_effect=Encoder.encode) as encode:
        yield lambda: sum(len(call.args[1]) for call in encode.call_args_list)


@pytest.mark.parametrize("unit", ["Hello there. ", "x", " ", "<|im_end|>"])
@pytest.mark.parametrize("as_prompt", [str, lambda text: [user(text)]], ids=["string", "messages"])
def test_a_prompt_of_20_mb_is_refused_after_encoding_one_piece(unit, as_prompt, characters_encoded):
    with pytest.raises(UsageError, match="context holds 2048"):
        Template(chatml_tokenizer()).encode(as_prompt(unit * (20_000_000 // len(unit))), 2048)
    assert characters_encoded() < 2 * PIECE_LENGTH


def test_a_chat_drops_a_huge_turn_without_encoding_it(characters_encoded):
    window = Window(Template(chatml_tokenizer()), 200)
    messages = [user("Hi"), REPLY, user("x" * 20_000_000), REPLY, user("Who?"), REPLY, user("Why?")]
    assert window.fit(messages) == messages[4:]
    assert window.fit(messages[:3]) == messages[2:3]
    assert characters_encoded() < 3 * PIECE_LENGTH


def test_a_long_prompt_that_fits_is_never_refused():
    tokenizer, gap = chatml_tokenizer(), " " * (3 * PIECE_LENGTH)
    trimming = CHATML_TEMPLATE.replace("message.content", "message.content | trim")
    assert Template(tokenizer, trimming).encode([user("Hi" + gap)], 32) == Template(tokenizer).encode([user("Hi")])

    prose = "The capital of France is Paris. " * 5000
    assert Template(tokenizer).encode(prose, len(tokenizer.encode(prose))) == tokenizer.encode(prose)

    tokenizer.add_tokens([AddedToken("<strip>", lstrip=True, rstrip=True)])
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("~", "")
    for text in (f"Hi{gap}<strip>", f"<strip>{gap}Hi", "Hi" + "~" * len(gap)):
        assert Template(tokenizer).encode(text, 4) == tokenizer.encode(text)
