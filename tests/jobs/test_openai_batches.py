"""OpenAI's batch files, in and out."""

import pytest

from tests.jobs.support import read_rows, write_rows
from tests.support import user


def request(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-4o-mini", **body}}


def test_a_batch_file_gets_a_batch_output(generate, lm, model, source, out):
    sampling = {"temperature": 1.5, "seed": 3, "presence_penalty": 1}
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
