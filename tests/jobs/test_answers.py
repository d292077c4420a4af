"""A job on one process: what it answers, and how it reads and writes rows."""

import json

import pytest
import torch

from helpers import UsageError
from helpers.backends.fast.backend import FastBackend
from helpers.backends.hf.backend import TransformersBackend
from helpers.jobs.reading import json_lines
from tests.jobs.support import as_rows, expected_rows, read_rows, write_rows
from tests.support import solo_generate, tiny_lm, user

PROMPTS = ["Hi", [user("Who are you?")], "Monday, Tuesday, Wednesday,", "Hi", "The capital", [user("Who are you?")]]


def test_greedy_answers_are_those_of_transformers(generate, lm, source, out):
    prompts = ["The capital of France", "Hi"]
    write_rows(source, as_rows(prompts))
    assert generate().exit_code == 0
    for prompt, row in zip(prompts, read_rows(out), strict=True):
        ids = lm.tokenizer.encode(prompt)
        reply = solo_generate(lm.as_transformers(), ids, 4, {lm.tokenizer.eos_token_id})
        assert row["text"] == lm.tokenizer.decode(reply, skip_special_tokens=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.5, "seed": 0, "batch_size": 1},
        {"temperature": 2.0, "seed": 3, "top_k": 9, "top_p": 0.8, "min_p": 0.3, "repetition_penalty": 1.4},
        {"stop": ["a", "e"], "stop_ids": list(range(60)), "template": "user-bot"},
    ],
)
def test_a_job_equals_generate(generate, lm, source, out, settings):
    write_rows(source, as_rows(PROMPTS * 3))
    generate(**settings)
    assert read_rows(out) == expected_rows(lm, PROMPTS * 3, max_new_tokens=4, **settings)


def test_a_draft_gives_what_it_gives_in_generate(generate, lm, model, source, out):
    write_rows(source, as_rows(PROMPTS))
    for flag, draft in [("lookup", "lookup"), (model, lm)]:
        generate(draft=flag, temperature=1.0, seed=0, overwrite=True)
        assert read_rows(out) == expected_rows(lm, PROMPTS, max_new_tokens=4, draft=draft, temperature=1.0, seed=0)


@pytest.mark.slow
def test_the_fast_decoder_computes_a_shared_prefix_once_for_the_whole_file(generate, lm, source, out, monkeypatch):
    forward, fed = FastBackend.forward, []

    def counting(self, cache, feeds, **options):
        fed.extend(map(len, feeds.values()))
        return forward(self, cache, feeds, **options)

    monkeypatch.setattr(FastBackend, "forward", counting)
    prompts = ["x" * 200 + str(row) for row in range(40)]
    write_rows(source, as_rows(prompts))
    generate(fast=True, batch_size=2)
    assert read_rows(out) == expected_rows(lm, prompts, max_new_tokens=4)
    assert sum(length > 100 for length in fed) == 1


def test_copies_are_counted_by_their_tokens_and_give_different_samples(generate, lm, source, out):
    prompts = [[user("Hi")], [user(" Hi ")]] * 5  # The template trims.
    write_rows(source, as_rows(prompts))
    generate(temperature=2.0, seed=1, batch_size=1)
    assert read_rows(out) == expected_rows(lm, prompts, max_new_tokens=4, temperature=2.0, seed=1)
    assert len({row["text"] for row in read_rows(out)}) == 10


@pytest.mark.parametrize(
    "save",
    [
        lambda lines: "\ufeff" + "\r\n".join(lines) + "\r\n",
        lambda lines: "\n \n" + "\n\n".join(lines),
        lambda lines: "\r".join(f"  {line}\t" for line in lines),
        lambda lines: "".join(f"\ufeff{line}\n" for line in lines),
    ],
    ids=["windows", "blank lines", "padded", "joined files"],
)
def test_files_as_people_save_them(generate, lm, source, out, save):
    prompts = ["Café", "one\u2028line\x85", "Hi"]
    source.write_bytes(save([json.dumps(row, ensure_ascii=False) for row in as_rows(prompts)]).encode())
    assert generate().exit_code == 0
    assert read_rows(out) == expected_rows(lm, prompts, max_new_tokens=4)


def test_other_fields_are_passed_through(generate, lm, source, out):
    extras = {"tags": ["é", None], "odd": "\ud83d \u2028", "big": 2**70, "line": 9, "input_text": 1}
    write_rows(source, [{"id": 0, "prompt": "Hi", "messages": None, "text": "gold", "error": "no", **extras}] * 2)
    assert generate().exit_code == 0
    [answer] = expected_rows(lm, ["Hi"], max_new_tokens=4)
    assert read_rows(out) == [answer | extras | {"input_input_text": "gold", "input_error": "no"}] * 2


def test_bad_rows_get_errors_and_the_rest_go_on(generate, lm, source, out, monkeypatch):
    monkeypatch.setattr(json_lines, "LONGEST_LINE", 5000)
    bad = {
        b'{"prompt": "Hi"': "not JSON",
        b"[" * 4000: "not JSON",
        b'["Hi"]': "not a JSON object",
        b'{"question": "Hi"}': "neither",
        b'{"prompt": "Hi", "messages": []}': "both",
        b'{"messages": "Hi"}': "is a string",
        b'{"messages": [{"role": "me", "content": "Hi"}]}': "role",
        b'{"prompt": 5}': "int",
        b'{"prompt": ""}': "empty",
        b'{"prompt": "caf\xe9"}': "UTF-8",
        b'{"prompt": "%s"}' % (b"x" * 12000): "longer than 5,000",
        b'{"id": "long", "tag": 1, "prompt": "%s"}' % (b"x" * 300): "context holds 256",
    }
    source.write_bytes(b"\n".join([b'{"prompt": "Hi"}', b"", *bad, b'{"prompt": "Hi"}']))
    for _ in ("first run", "nothing left to do"):
        result = generate(temperature=1.0, seed=0)
        assert result.exit_code == 1 and "12 could not be answered" in result.output
    first, *errors, last = read_rows(out)
    for line, (row, cause) in enumerate(zip(errors, bad.values(), strict=True), start=3):
        assert row["line"] == line and cause in row["error"] and "text" not in row
    assert (errors[-1]["id"], errors[-1]["tag"]) == ("long", 1)
    assert [first["text"], last["text"]] == [c.text for c in lm.generate(["Hi", "Hi"], 4, temperature=1.0, seed=0)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "Hi"}\n'.encode("utf-16"), "UTF-8"),
        (b'[{"prompt": "Hi"}]', "one object a line"),
        (b"", "no rows"),
        ("\ufeff \n\n".encode(), "no rows"),
    ],
)
def test_a_file_that_is_empty_or_of_another_kind_is_refused_whole(generate, source, out, content, cause):
    source.write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        generate()
    assert list(out.parent.iterdir()) == [source]


def test_a_template_file_that_cannot_be_read_is_named(generate, source, tmp_path):
    write_rows(source, as_rows(PROMPTS))
    (tmp_path / "wide.jinja").write_text("{{ messages }}", encoding="utf-16")
    for name in ("wide.jinja", "absent.jinja"):
        with pytest.raises(UsageError, match=f"{name} can't be read"):
            generate(template=tmp_path / name)


def test_running_out_of_memory_halves_the_batch(generate, lm, source, out, monkeypatch):
    prompts = [*PROMPTS, "x" * 100, *PROMPTS]
    settings = {"temperature": 1.0, "seed": 0}
    expected = expected_rows(lm, prompts, max_new_tokens=4, **settings)
    forward, tried = TransformersBackend.forward, []

    def short_of_memory(self, cache, feeds, **options):
        is_prefill = all(held.is_starting for held in cache.sequences.values())
        if is_prefill:
            tried.append(len(feeds))
        if max(map(len, feeds.values())) > 90 or (len(feeds) > 2 and not is_prefill):
            raise torch.OutOfMemoryError
        return forward(self, cache, feeds, **options)

    monkeypatch.setattr(TransformersBackend, "forward", short_of_memory)
    monkeypatch.setattr("gc.collect", lambda: 0)  # Slow, with transformers loaded.
    write_rows(source, as_rows(prompts))
    assert generate(batch_size=8, **settings).exit_code == 1
    rows = read_rows(out)
    assert "even alone" in rows.pop(6)["error"]
    assert rows == expected[:6] + expected[7:]
    assert tried[:8] == [8, 4, 2, 1, 8, 4, 2, 2]


@pytest.mark.parametrize("fast", [False, True])
def test_a_row_that_gives_nan_gets_an_error_and_the_rest_go_on(generate, lm, source, out, tmp_path, monkeypatch, fast):
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    broken = tiny_lm()
    broken.as_transformers().model.embed_tokens.weight.data[lm.tokenizer.encode(" pirate")[-1]] = torch.nan
    broken.as_transformers().save_pretrained(tmp_path / "broken")
    broken.tokenizer.save_pretrained(tmp_path / "broken")
    prompts = ["Hi", "Answer like a pirate", "The capital"]
    write_rows(source, as_rows(prompts))
    assert generate(model=tmp_path / "broken", **({"fast": True} if fast else {})).exit_code == 1
    rows = read_rows(out)
    assert (rows[1]["line"], "NaN" in rows[1]["error"]) == (2, True)
    assert rows[::2] == expected_rows(lm, prompts, max_new_tokens=4)[::2]
