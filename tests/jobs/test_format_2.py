"""What format 3 added, and that a job whose progress file has format 2 goes on without it."""

import inspect
import sqlite3
from contextlib import closing

import typer

from helpers import LanguageModel
from helpers.cli import app
from helpers.jobs.progress import progress_path
from tests.jobs.support import as_rows, expected_rows, read_rows, write_rows
from tests.support import user

TABLE = "prompt,Presence Penalty,logit_bias\n" + 'Hi,"-1,5","{""70"": 100}"\n' * 2
TEMPLATE = "{{ tools | tojson if tools }}{% for message in messages %}{{ message.content }}{% endfor %}"
TOOL = {"type": "function", "function": {"name": "ping", "strict": True}}


def interrupt_in_format_2(out):
    """Keep the first answer alone."""
    out.write_bytes(b"")
    with closing(sqlite3.connect(progress_path(out))) as database:
        database.executescript(
            "PRAGMA user_version = 2; DELETE FROM answers WHERE row > 0; DELETE FROM settings WHERE name = 'as_data';"
        )


def test_the_newer_settings_stay_data_and_keep_their_headings(generate, lm, source, out):
    source.write_text(TABLE)
    generate(as_data="all")  # As format 2 read these columns.
    whole = out.read_bytes()
    interrupt_in_format_2(out)
    assert "without reading the rows' logit_bias" in generate().output
    assert out.read_bytes() == whole

    assert "own settings: presence_penalty, logit_bias" in generate(overwrite=True).output
    assert [row["text"] for row in read_rows(out)] == [lm.tokenizer.decode([70] * 4)] * 2


def test_the_flags_for_penalties_and_biases_reach_the_sampler(generate, lm, source, out):
    write_rows(source, as_rows(["Hi"]))
    settings = {"max_new_tokens": 30, "frequency_penalty": 2, "presence_penalty": -1}
    generate(**settings, logit_bias='{"70": 12, "71": 12}')
    assert read_rows(out) == expected_rows(lm, ["Hi"], **settings, logit_bias={70: 12, 71: 12})
    assert generate(**settings, logit_bias='{"71": 12, "70": 12.0}').exit_code == 0  # The same job.


def test_each_argument_of_generate_has_a_flag_unless_only_a_server_needs_it():
    flags = {parameter.name for parameter in typer.main.get_command(app).commands["generate"].params}
    arguments = inspect.signature(LanguageModel.generate).parameters.keys() - {"self", "prompts", "progress"}
    assert arguments - flags == {"choices", "ignore_eos", "prompt_logprobs"}  # --choice is repeated for each choice.


def test_a_strict_tool_is_only_shown_to_the_model(generate, source, out):
    row = {"messages": [user("Hi")], "tools": [TOOL]}
    write_rows(source, [row, row, {"custom_id": "a", "url": "/v1/chat/completions", "body": row}])
    generate(template=TEMPLATE)
    assert all("can't be strict" in str(answer["error"]) for answer in read_rows(out))
    interrupt_in_format_2(out)
    generate(template=TEMPLATE)
    _, plain, request = read_rows(out)
    assert "text" in plain and request["error"]  # Format 2 never ignored "strict" in an OpenAI request.


def test_the_flag_for_a_tool_choice_forces_the_call(generate, source, out):
    write_rows(source, [{"messages": [user("Hi")], "tools": [TOOL, {"type": "function", "function": {"name": "add"}}]}])
    generate(template=TEMPLATE, tool_choice="ping", no_parallel_tool_calls=True, max_new_tokens=60)
    assert read_rows(out)[0]["tool_calls"] == [{"name": "ping", "arguments": {}}]
