"""A job whose progress file has format 1 goes on as release f12c260 would have answered it."""

import sqlite3
from contextlib import closing

from helpers.jobs.progress import progress_path
from tests.jobs.support import read_rows, write_rows
from tests.support import user

THINKING = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: <think>"
ROW = {
    "messages": [user("Hi"), {"role": "assistant", "content": "Hello"}],
    "max_tokens": 1,
    "seed": 5,
    "choices": ["a", "b"],
    "logprobs": 2,
    "reasoning": "gold",
}


def interrupt_in_format_1(out):
    """Format 1 differs only in its number, and in the first answer, which stands for one that the release wrote."""
    out.write_bytes(b"")
    with closing(sqlite3.connect(progress_path(out))) as database:
        database.executescript(
            "PRAGMA user_version = 1; DELETE FROM answers; INSERT INTO answers VALUES (0, x'7b7d0a', 0);"
        )


def test_the_remaining_rows_ignore_their_settings_start_a_new_turn_and_are_not_parsed(generate, lm, source, out):
    write_rows(source, [ROW] * 3 + [{"prompt": [5, 6]}])
    flags = {"template": THINKING, "temperature": 1.5, "seed": 0}
    generate(**flags)
    interrupt_in_format_1(out)
    assert "An earlier release began this job" in generate(**flags).output

    ids = lm.tokenizer.encode("user: Hi\nassistant: Hello\nassistant: <think>", add_special_tokens=False)
    replies = lm.generate([ids] * 3, 4, temperature=1.5, seed=0)
    echoed = {name: value for name, value in ROW.items() if name != "messages"}
    expected = [{"id": n, "text": replies[n].text, "finish_reason": "length", **echoed} for n in (1, 2)]
    *answers, of_ids = read_rows(out)
    assert answers == [{}, *expected] and "refused" in of_ids["error"]

    assert "own settings: seed, logprobs, choices, max_tokens" in generate(**flags, overwrite=True).output
    assert all("logprobs" in row and row["input_reasoning"] == "gold" for row in read_rows(out)[:3])
