import json
import sqlite3
from contextlib import closing

import pytest
from typer.testing import CliRunner

from helpers.cli import app
from tests.released.support import read_json, unpack


@pytest.fixture(params=["plain", "fast"])
def job(request, release, tmp_path, monkeypatch):
    """The job and its model are not where they were recorded: docs/jobs.md lets both move."""
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    return unpack(release / "jobs.zip", tmp_path / "jobs") / request.param


def resume(job, model):
    arguments = ["generate", job / "prompts.jsonl", "--model", model, "--out", job / "answers.jsonl"]
    result = CliRunner().invoke(app, [*map(str, arguments), *read_json(job / "flags.json")], catch_exceptions=False)
    assert result.exit_code == 1, result.output  # Complete, with the rows that have no prompt as errors.


def read_rows(path):
    """An error's wording may change."""
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    return [row | {"error": True} if "error" in row else row for row in rows]


def test_a_killed_job_ends_as_it_did_uninterrupted(job, model):
    before = (job / "answers.jsonl").read_bytes()
    resume(job, model)
    assert (job / "answers.jsonl").read_bytes().startswith(before)
    for row, expected in zip(read_rows(job / "answers.jsonl"), read_rows(job / "uninterrupted.jsonl"), strict=True):
        assert {field: row.get(field) for field in expected} == expected


def test_a_killed_job_does_not_answer_its_finished_rows_again(job, model):
    """The seed would give the same answers again, so the stored ones are marked first."""

    def marked(lines):
        return lines.replace(b'{"id":', b'{"kept": true, "id":')

    out = job / "answers.jsonl"
    out.write_bytes(marked(out.read_bytes()))
    with closing(sqlite3.connect(job / "answers.jsonl.progress")) as progress, progress:
        progress.create_function("marked", 1, marked)
        progress.execute("UPDATE answers SET encoded = marked(encoded)")
        finished = [row for (row,) in progress.execute("SELECT row FROM answers ORDER BY row")]
    resume(job, model)
    assert [index for index, row in enumerate(read_rows(out)) if "kept" in row] == finished
