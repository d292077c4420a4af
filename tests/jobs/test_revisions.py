"""--revision, on a model that has two commits in an offline Hub cache."""

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

import helpers
from helpers.cli import app
from tests.jobs.support import as_rows, expected_rows, read_rows, write_rows
from tests.support import save_tiny

NAME, COMMITS = "some/model", {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    repository = tmp_path / "cache" / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for seed, (branch, commit) in enumerate(COMMITS.items()):
        save_tiny(repository / "snapshots" / commit, seed=seed)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return repository


def test_a_job_runs_its_revision_and_knows_it_by_its_commit(generate, repository, source, out):
    write_rows(source, as_rows(["Hi"]))
    generate(model=NAME, revision="v1")
    older = helpers.load(repository / "snapshots" / COMMITS["v1"], device="cpu")
    assert read_rows(out) == expected_rows(older, ["Hi"], max_new_tokens=4)
    assert "1 of them" in generate(model=NAME, revision=COMMITS["v1"]).output
    with pytest.raises(helpers.UsageError, match=r"model was .bbb.* is now .aaa"):
        generate(model=NAME)
    (repository / "refs" / "v1").write_text(COMMITS["main"])
    with pytest.raises(helpers.UsageError, match="model was"):
        generate(model=NAME, revision="v1")


@pytest.mark.parametrize("command", ["chat --model {model}", "doctor {model}", "export {model} --out {out}"])
def test_the_other_commands_load_their_revision(command, repository, out):
    (repository / "snapshots" / COMMITS["v1"] / "config.json").write_text('{"model_type": "bert"}')
    arguments = [word.format(model=NAME, out=out) for word in command.split()]
    result = CliRunner().invoke(app, [*arguments, "--revision", "v1"])
    assert "is a bert model" in f"{result.exception} {result.output}"


def test_a_job_knows_a_tokenizer_on_the_hub_by_its_commit(generate, repository, source):
    write_rows(source, as_rows(["Hi"]))
    generate(tokenizer=NAME)
    (repository / "refs" / "main").write_text(COMMITS["v1"])
    with pytest.raises(helpers.UsageError, match=r"tokenizer was .aaa.* is now .bbb"):
        generate(tokenizer=NAME)
