"""That the benchmark's sections on scores and schemas compare like with like, and count rightly."""

import json
import urllib.request

import pytest
import torch
from typer.testing import CliRunner

from helpers import LanguageModel, UsageError
from helpers.backends.fast.backend import FastBackend
from helpers.bench import constraints, display, schemas, scoring
from helpers.bench.subject import Subject
from helpers.cli import app
from helpers.constraints import GrammarMask
from helpers.text.schemas import read_schema
from tests.support import save_tiny

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
SCHEMAS = {
    "flag.json": {"type": "boolean"},
    "deep/down/colour.json": {"enum": ["red", "green"]},
    "long.json": {"type": "array", "minItems": 100},
    "unique.json": {"type": "array", "uniqueItems": True},
    "both.json": {"uniqueItems": True, "propertyNames": {"maxLength": 3}},
    "format.json": {"type": "string", "format": "postcode"},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=512))


@pytest.fixture
def subject(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    monkeypatch.setattr(schemas, "MAX_NEW_TOKENS", 20)
    for name, schema in SCHEMAS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(schema), encoding="utf-8-sig")
    (tmp_path / "broken.json").write_bytes(b"{\xff")
    return Subject(checkpoint, torch.device("cpu"), 2, tmp_path, scale=0.25, schemas=tmp_path)


@pytest.fixture
def fed(monkeypatch):
    """For each timed call, how many tokens the fast decoder computed at each step."""
    calls, forward = [[]], FastBackend.forward

    def count(backend, cache, feeds, *arguments, **options):
        calls[-1].append(sum(map(len, feeds.values())))
        return forward(backend, cache, feeds, *arguments, **options)

    def seconds(action, *arguments, **options):
        calls.append([])
        action(*arguments, **options)
        calls.append([])
        timed.append(calls[-2])
        return 1.0

    timed = []
    monkeypatch.setattr(FastBackend, "forward", count)
    for section in (scoring, constraints):
        monkeypatch.setattr(section, "seconds", seconds)
    return timed


def test_scoring_computes_the_prompt_in_every_repeat_and_agrees_with_its_peer(subject, fed):
    figures = list(scoring.measure(subject))
    prompt_length = int(figures[0].quantity.split()[-2])
    first, second = (steps for steps in fed if steps)
    assert first == second and first[0] == prompt_length
    differences = [figure.median for figure in figures if figure.unit == "nats"]
    assert len(differences) == 2 and max(differences) < 1e-3


def test_a_wrong_score_shows_in_the_difference(subject, monkeypatch):
    score = LanguageModel.score
    monkeypatch.setattr(LanguageModel, "score", lambda lm, prompt, choices: score(lm, prompt, choices[::-1]))
    assert min(figure.median for figure in scoring.measure(subject) if figure.unit == "nats") > 0.1


def test_the_unconstrained_peer_runs_the_same_steps_even_when_replies_end_early(subject, fed, monkeypatch):
    monkeypatch.setattr(constraints, "ORDER", {"enum": ["a", "bookshop"]})
    monkeypatch.setattr(constraints, "BATCH_SIZES", [3])
    peer, ours, *_ = constraints.measure(subject)
    assert fed[0] == fed[1] == fed[2] == fed[3] and len(fed[0]) < subject.scaled(128)
    assert peer.median == ours.median == 3 + sum(fed[0][1:])  # Each took a second, and the prefill gave 3 tokens.


@pytest.mark.slow
def test_the_command_runs_the_three_sections_and_counts_every_schema_once(subject, capsys):
    options = ["--model", subject.model, "--device", "cpu", "--schemas", str(subject.schemas), "--quick", "--json"]
    options += ["--only", "scoring", "--only", "constraints", "--only", "schemas", "--repeats", "1"]
    result = CliRunner().invoke(app, ["bench", *options])
    assert result.exit_code == 0, result.exception
    found = json.loads(result.stdout)
    assert {row["contender"]: row["median"] for row in found["sections"]["schemas"]} == {
        **{"refused": 4, "finished": 2, "cut at 20 tokens": 1, "failed": 0, "valid": 2, "not valid": 0},
        **{"uniqueItems": 2, "propertyNames": 1, "Unknown format": 1, "schema is not JSON": 1},
    }
    assert sorted(found["schemas"]["valid"]) == ["deep/down/colour.json", "flag.json"]
    assert sum(constraints.PEER in row["ratios"] for row in found["sections"]["constraints"]) == 2
    assert sum(scoring.PEER in row["ratios"] for row in found["sections"]["scoring"]) == 2
    display.show(found)
    assert "uniqueItems" in capsys.readouterr().out


def test_a_reply_that_breaks_its_schema_is_named_and_so_is_a_failed_request(subject, monkeypatch, capsys):
    allowed = GrammarMask.allowed

    def faulty(mask, reply):
        if len(reply) > 15:
            raise UsageError("The mask broke.")
        return allowed(mask, reply)

    monkeypatch.setattr(GrammarMask, "allowed", faulty)
    monkeypatch.setattr(
        "helpers.text.constraint_rules.read_schema", lambda text: read_schema(text.replace("boolean", "null"))
    )
    (subject.schemas / "broken.json").unlink()
    display.show({"model": "", "machine": {}, "sections": {}, "schemas": vars(schemas.measure(subject))})
    printed = " ".join(capsys.readouterr().out.split())
    assert "The reply for flag.json is not valid. At $: None is not of type 'boolean'" in printed
    assert "The request for long.json failed. The mask broke." in printed


@pytest.mark.parametrize(
    ("schema", "reply", "objection"),
    [
        ({"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, "1", "less than or equal to the minimum"),
        ({"format": "date"}, '"2023-02-30"', "is not a 'date'"),
        ({"type": "object"}, "{", "could not be checked"),
        ({"pattern": r"\p{L}"}, '"a"', "could not be checked"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"type": "string"}}}, "1", "not of type 'string'"),
    ],
)
def test_the_validator_follows_the_draft_and_checks_formats(schema, reply, objection):
    assert objection in schemas.objection_to(reply, json.dumps(schema))


def test_the_validator_fetches_no_reference(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(urllib.request, "urlopen", opened.append)
    schema = json.dumps({"$ref": (tmp_path / "other.json").as_uri()})
    assert "could not be checked" in schemas.objection_to("1", schema) and not opened


def test_the_sample_is_seeded_and_an_empty_folder_is_refused(subject, tmp_path):
    assert len(schemas.sample(tmp_path, 3)) == 3 and schemas.sample(tmp_path, 3) == schemas.sample(tmp_path, 3)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match=r"no \.json file"):
        schemas.sample(tmp_path / "empty", 3)
