"""SmolLM2 and GPT-2, in fp32, against transformers and against values that are known for them."""

import pytest

import helpers
from tests.support import GPT2, SMOL, solo_generate, user

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def smol():
    return helpers.load(SMOL, dtype="float32")


@pytest.fixture(scope="module")
def gpt2():
    return helpers.load(GPT2, dtype="float32")


def test_smol_batch_equals_solo_generate(smol):
    chats = [[user("How many hours are in a day?")], [user("Hi")], [user("Write a long story about a cat at sea.")]]
    for chat, completion in zip(chats, smol.generate(chats, 20), strict=True):
        ids = smol.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert completion.token_ids == solo_generate(smol.as_transformers(), ids, 20, {smol.tokenizer.eos_token_id})


def test_gpt2_batch_equals_solo_generate(gpt2):
    prompts = ["Once upon a", "The Eiffel Tower is in the city of", "Hello"]
    for prompt, completion in zip(prompts, gpt2.generate(prompts, 12), strict=True):
        assert completion.token_ids == solo_generate(gpt2.as_transformers(), gpt2.tokenizer.encode(prompt), 12, {50256})
    assert gpt2.tokenizer.pad_token is None


def test_a_seeded_sample_is_the_same_alone_and_in_a_batch(smol):
    options = {"max_new_tokens": 12, "temperature": 1.2, "seed": 5}
    assert smol.generate(["My favourite", "A much longer neighbour, to pad it"], **options)[:1] == smol.generate(
        ["My favourite"], **options
    )


def test_a_stop_string_that_ends_inside_a_token(gpt2):
    prompt = "Monday, Tuesday, Wednesday,"
    assert gpt2.generate([prompt], 9, stop=["day, Fri"])[0].text == " Thurs"
    assert list(gpt2.stream(prompt, 9, stop=["day, Fri"])) == [" Thurs"]


def test_characters_that_span_tokens_stream_whole(gpt2):
    pieces = list(gpt2.stream("🙂🙂🙂🙂🙂🙂", 6))
    assert pieces == ["🙂"] * 3


def test_gpt2s_context(gpt2):
    with pytest.raises(helpers.UsageError, match=r"1100 tokens.*1024"):
        gpt2.generate([" a" * 1100])
    completion = gpt2.generate([" a" * 1021], 50)[0]
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")


def test_text_that_tokenizes_differently_once_joined(gpt2):
    start = "It was a quiet day. " * 12 + "She opened the"
    gpt2.generate([start + " note"], 2)
    (reply,) = gpt2.generate([start + " notebook and began to"], 2)
    ids = gpt2.tokenizer.encode(start + " notebook and began to")
    assert reply.cached_tokens == len(gpt2.tokenizer.encode(start))
    assert reply.token_ids == solo_generate(gpt2.as_transformers(), ids, 2, {50256})


def test_an_edited_question_is_the_one_that_is_answered(smol):
    chat = smol.chat()
    assert "Paris" in chat.send("What is the capital of France?", 10).text
    chat.messages[:] = [user("What is the capital of Italy?")]
    reply = chat.send(max_new_tokens=10)
    assert "Rome" in reply.text and reply.cached_tokens > 25


def test_a_plain_chat_ends_where_the_model_starts_the_users_line(gpt2):
    example = [user("What is the capital of Italy?"), {"role": "assistant", "content": "The capital of Italy is Rome."}]
    chat = gpt2.chat(template="user-bot", messages=example)
    first = chat.send("What is the capital of France?", 30)
    assert (first.text, first.finish_reason) == ("The capital of France is Paris.", "stop")
    assert chat.send("And of Spain?", 2).cached_tokens >= first.prompt_tokens + len(first.token_ids) - 1
