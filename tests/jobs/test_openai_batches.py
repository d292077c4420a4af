"""OpenAI's batch files, in and out."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from helpers import UsageError
from helpers.completion import Completion
from helpers.openai_format.replies import chat_reply, token_text
from helpers.openai_format.requests import read_body
from tests.jobs.support import read_rows, write_rows
from tests.support import user

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def request(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-4o-mini", **body}}


def test_a_batch_file_gets_a_batch_output(generate, lm, model, source, out):
    sampling = {"temperature": 1.5, "seed": 3}
    rows = [
        request("chat", messages=[user("Hi")], max_tokens=3, logprobs=True, top_logprobs=2, n=1, **sampling),
        request("text", "/v1/completions", prompt=["Rome"], logprobs=1),
        request("many", messages=[user("Hi")], n=2),
        request("vector", "/v1/embeddings", input="Hi"),
    ]
    write_rows(source, rows).write_text(source.read_text() + "{broken\n")
    result = generate()
    assert result.exit_code == 1 and "whichever model they name" in result.output
    chat, text, *errors = answers = read_rows(out)
    assert [list(row) for row in answers] == [["id", "custom_id", "response", "error"]] * 5
    assert [row["custom_id"] for row in answers] == ["chat", "text", "many", "vector", None]

    [expected] = lm.generate([[user("Hi")]], 3, logprobs=2, **sampling)
    body = chat["response"]["body"]
    [choice] = body["choices"]
    assert (chat["error"], chat["response"]["status_code"], body["model"]) == (None, 200, str(model))
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected.text, "length")
    assert body["usage"]["total_tokens"] == expected.prompt_tokens + 3
    for entry, step in zip(choice["logprobs"]["content"], expected.logprobs, strict=True):
        assert entry["token"] == lm.tokenizer.decode([step.token_id]) and len(entry["top_logprobs"]) == 2
        assert entry["logprob"] == pytest.approx(step.logprob, abs=1e-3)

    [choice] = text["response"]["body"]["choices"]
    assert choice["text"] == lm.generate(["Rome"], 4)[0].text
    assert [len(column) for column in choice["logprobs"].values()] == [4] * 4
    for line, (row, cause) in enumerate(zip(errors, ["n is 2", "/v1/embeddings", "not JSON"], strict=True), start=3):
        assert row["response"] is None and row["error"]["line"] == line and cause in row["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"frequency_penalty": 0.5},
        {"logit_bias": {"5": 100}},
        {"tool_choice": "required", "tools": [TOOL]},
        {"parallel_tool_calls": False, "tools": [TOOL]},
        {"reasoning_effort": "low"},
        {"a_field_of_the_future": 1},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "no schema"}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_is_not_honoured_is_refused_by_name(fields):
    with pytest.raises(UsageError, match=next(iter(fields))):
        read_body({"messages": [user("Hi")], **fields}, chat=True)


def test_strict_tools_are_refused_unless_no_tool_may_be_called():
    body = {"messages": [user("Hi")], "tools": [{"type": "function", "function": {"name": "add", "strict": True}}]}
    with pytest.raises(UsageError, match="strict"):
        read_body(body, chat=True)
    harmless = {"user": "me", "presence_penalty": 0.0, "stop": None}
    assert read_body(body | harmless | {"tool_choice": "none"}, chat=True) == ([user("Hi")], {"tools": []})


def test_a_tool_call_has_its_arguments_as_json_text(lm):
    call = {"name": "add", "arguments": {"a": 1}}
    completion = Completion("", [1], "stop", 1, 0, reasoning="Hm.", tool_calls=[call])
    [choice] = chat_reply(completion, lm.tokenizer, "model", "0")["choices"]
    message = choice["message"]
    assert (choice["finish_reason"], message["content"], message["reasoning"]) == ("tool_calls", None, "Hm.")
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"a": 1}


def test_a_token_keeps_the_space_that_sentencepiece_drops():
    backend = Tokenizer(models.WordLevel({"a": 0, "▁yes": 1}, unk_token="a"))
    backend.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    assert (tokenizer.decode([1]), token_text(tokenizer, 1)) == ("yes", " yes")
