"""Each row's own settings, and the flags that they replace."""

import json
import re

import jsonschema
import pytest
import torch

from helpers import UsageError
from helpers.jobs.progress import Progress
from tests.jobs.support import read_rows, write_rows
from tests.support import user

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
FLAGS = {"max_new_tokens": 6, "temperature": 1.5, "seed": 0, "top_k": 50}
SPELLINGS = [
    ({"max_new_tokens": 2}, None),
    ({"max_tokens": 3.0}, {"max_new_tokens": 3}),
    ({"max_completion_tokens": 9, "top_p": float("nan")}, {"max_new_tokens": 9}),
    ({"temperature": 0}, None),
    ({"temperature": 0, "repetition_penalty": 0.2}, None),
    ({"temperature": 0, "frequency_penalty": -2}, None),
    ({"temperature": 0, "presence_penalty": -2}, None),
    ({"logit_bias": {"70": 100}}, None),
    ({"top_k": 2}, None),
    ({"top_k": -1}, {"top_k": None}),
    ({"top_p": 0.1}, None),
    ({"min_p": 0.9}, None),
    ({"stop": list("aeiou")}, None),
    ({"stop_ids": list(range(200))}, None),
    ({"seed": 1}, None),
    ({"regex": "[0-9]{3}"}, None),
    ({"choices": ["yes", "no"]}, None),
    ({"schema": SCHEMA}, None),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, {"schema": SCHEMA}),
    ({"response_format": {"type": "json_object"}}, {"schema": {"type": "object"}}),
]


def texts(out):
    return [row.get("text") for row in read_rows(out)]


def test_each_setting_of_a_row_replaces_the_flag(generate, lm, source, out):
    write_rows(source, [{"prompt": f"Row {n}", **fields} for n, (fields, _) in enumerate(SPELLINGS)])
    assert generate(**FLAGS).exit_code == 0
    for n, (text, (fields, keywords)) in enumerate(zip(texts(out), SPELLINGS, strict=True)):
        assert text == lm.generate([f"Row {n}"], **FLAGS | (keywords or fields))[0].text, fields
        assert text != lm.generate([f"Row {n}"], **FLAGS)[0].text, fields


def test_a_bad_setting_fails_its_row_alone(generate, source, out):
    bad = {
        "temperature is 'hot'": {"temperature": "hot"},
        "max_tokens is 0": {"max_tokens": 0},
        "disagrees": {"max_tokens": 1, "max_new_tokens": 2},
        "seed is 0.5": {"seed": 0.5},
        "choices": {"choices": {"text": ["a"], "label": ["A"]}},
        "schema": {"schema": "CREATE TABLE t (a int)"},
        "regex": {"regex": "("},
        "one constraint": {"regex": "a", "choices": ["a"]},
        "response_format is": {"response_format": "json"},
        "set logprobs to true": {"logprobs": False, "top_logprobs": 2},
        "continuations is": {"continuations": "yes"},
    }
    write_rows(source, [{"prompt": "Hi", **fields} for fields in [*bad.values(), {}]])
    assert generate(**FLAGS).exit_code == 1
    *errors, last = read_rows(out)
    for cause, row in zip(bad, errors, strict=True):
        assert cause in row["error"]
    assert "text" in last


def test_a_column_that_only_shares_a_settings_name_is_announced_and_can_be_data(generate, lm, source, out):
    data = {"choices": ["Oslo", "Rome"], "temperature": -3.5}
    write_rows(source, [{"prompt": "Hi", "seed": None, **data}])
    assert "own settings: temperature, choices. " in generate().output
    assert "own settings: choices. " in generate(as_data="temperature", overwrite=True).output
    assert texts(out)[0] in data["choices"]
    assert "own settings" not in generate(as_data="all", overwrite=True).output
    [row] = read_rows(out)
    assert row["text"] == lm.generate(["Hi"], 4)[0].text and row.items() >= data.items()
    with pytest.raises(UsageError, match="as_data was"):
        generate()
    with pytest.raises(UsageError, match="names choice, which"):
        generate(as_data="choice")


def test_a_rows_constraint_replaces_the_jobs_constraint_or_stops(generate, source, out, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    write_rows(source, [{"prompt": "Hi"}, {"prompt": "Hi", "choices": ["a cat"]}])
    generate(schema=tmp_path / "schema.json", max_new_tokens=40)
    jsonschema.validate(json.loads(texts(out)[0]), SCHEMA)
    for flags, pattern in [
        ({"regex": "[0-9]{2}"}, "[0-9]{2}"),
        ({"choice": ["x", "y"]}, "x|y"),
        ({"stop": "a"}, "[^a]*"),
    ]:
        with pytest.raises(UsageError, match=r"(schema|regex|choices) was"):
            generate(max_new_tokens=40, **flags)
        generate(max_new_tokens=40, overwrite=True, **flags)
        assert re.fullmatch(pattern, texts(out)[0]) and texts(out)[1] == "a cat"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"schema": "absent.json"}, "--schema absent.json can't be read"),
        ({"template_args": "{'a': 1}"}, "pass a JSON object"),
        ({"template_args": "[]"}, "pass a JSON object"),
        ({"regex": "("}, "regex"),
    ],
)
def test_a_bad_flag_refuses_the_job(generate, source, out, flags, cause):
    write_rows(source, [{"prompt": "Hi"}])
    with pytest.raises(UsageError, match=cause):
        generate(**flags)
    assert not out.exists()


def test_logprobs_and_scores_are_those_of_transformers(generate, lm, source, out):
    ids = lm.tokenizer.encode("The capital")
    asks = [{}, {"logprobs": True, "top_logprobs": 3}, {"logprobs": False}, {"continuations": [[5], [6]]}]
    write_rows(source, [{"prompt": ids, **fields} for fields in asks])
    assert generate(logprobs=1).exit_code == 0
    one, three, none, scored = read_rows(out)
    expected = lm.as_transformers()(torch.tensor([ids])).logits[0, -1].log_softmax(-1).detach()
    top = three["logprobs"][0]["top"]
    assert [best["token_id"] for best in top] == expected.topk(3).indices.tolist()
    assert [best["logprob"] for best in top] == pytest.approx(expected.topk(3).values.tolist(), abs=1e-3)
    assert [len(step["top"]) for step in one["logprobs"]] == [1] * 4
    assert "logprobs" not in none and none["input_logprobs"] is False
    assert [score["logprob"] for score in scored["scores"]] == pytest.approx(expected[5:7].tolist(), abs=1e-3)
    assert none["text"] == lm.generate(["The capital"], 4)[0].text and "text" not in scored


def test_samples_depend_on_neither_the_batch_size_nor_an_interruption(generate, lm, source, out, monkeypatch):
    """Only the rows ask to sample, so the job can't tell from its flags that it has to count copies."""
    hot = {"messages": [user("Hi")], "temperature": 2}
    write_rows(source, [hot, hot | {"seed": 9}, hot | {"max_tokens": 2}] * 3)
    shared = lm.generate([hot["messages"]] * 6, [4, 2] * 3, temperature=2, seed=0)
    [own] = lm.generate([hot["messages"]], 4, temperature=2, seed=9)
    expected = [reply.text for n in (0, 2, 4) for reply in (shared[n], own, shared[n + 1])]
    generate(seed=0, batch_size=1)
    assert texts(out) == expected and len(set(expected)) == 7

    record = Progress.record

    def interrupted_once(self, answer):
        record(self, answer)
        if self.done == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "record", interrupted_once)
    assert generate(seed=0, batch_size=9, overwrite=True).exit_code != 0
    assert "4 of them" in generate(seed=0, batch_size=2).output
    assert texts(out) == expected


TEMPLATE = (
    "{# <tool_call> #}{{ tools | tojson if tools }}{{ mood }}{{ style }}"
    "{% for message in messages %}{{ message.content }}{% endfor %}{{ '<think>' if thinks }}"
)


def test_tools_and_template_arguments_reach_the_template(generate, lm, source, out, tmp_path):
    add, subtract = ([{"type": "function", "function": {"name": name}}] for name in ("add", "subtract"))
    (tmp_path / "tools.json").write_text(json.dumps(add))
    job = {"tools": add, "template_args": {"mood": "Glad", "style": "Brief"}}
    cases = [
        ({}, {}),
        ({"tools": subtract}, {"tools": subtract}),
        ({"tools": []}, {"tools": None}),
        ({"template_args": {"mood": "Sad"}}, {"template_args": {"mood": "Sad", "style": "Brief"}}),
        ({"chat_template_kwargs": {"thinks": True}}, {"template_args": job["template_args"] | {"thinks": True}}),
    ]
    write_rows(source, [{"messages": [user("Hi")], **fields} for fields, _ in cases])
    generate(template=TEMPLATE, tools=tmp_path / "tools.json", template_args=json.dumps(job["template_args"]))
    expected = [lm.generate([[user("Hi")]], 4, template=TEMPLATE, **job | own)[0] for _, own in cases]
    assert [(row["text"], row.get("reasoning")) for row in read_rows(out)] == [(c.text, c.reasoning) for c in expected]
    assert len(set(texts(out))) == 5 and ["reasoning" in row for row in read_rows(out)] == [False] * 4 + [True]


def test_a_column_called_reasoning_is_renamed_only_for_a_model_that_reasons(generate, source, out):
    write_rows(source, [{"prompt": "Hi", "reasoning": "gold"}])
    generate()
    assert read_rows(out)[0]["reasoning"] == "gold"
    assert "written as input_reasoning" in generate(template=TEMPLATE, overwrite=True).output
    assert "reasoning" not in read_rows(out)[0]
