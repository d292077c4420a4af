"""Other people's schemas: how many are refused, and whether the `jsonschema` package accepts each finished reply."""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from helpers.bench.prompts import SAMPLING
from helpers.bench.subject import Subject
from helpers.bench.timing import Figure, progress
from helpers.completion import Reply
from helpers.errors import UsageError

SAMPLE_SIZE = 200
MAX_NEW_TOKENS = 512
BATCH_SIZE = 16
REQUEST = "Write a short JSON object with made-up data."
"""The model is not shown the schema, so only the constraint can make a reply valid."""


@dataclass
class Outcomes:
    """What became of each schema, by the name of its file."""

    refused: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    cut: dict[str, str] = field(default_factory=dict)
    """The reply so far."""
    valid: list[str] = field(default_factory=list)
    not_valid: dict[str, dict[str, str]] = field(default_factory=dict)
    """The reply, and the validator's objection."""

    def figures(self) -> list[Figure]:
        finished = {"valid": len(self.valid), "not valid": len(self.not_valid)}
        endings = {
            "refused": len(self.refused),
            "finished": sum(finished.values()),
            f"cut at {MAX_NEW_TOKENS} tokens": len(self.cut),
            "failed": len(self.failed),
        }
        causes = Counter(cause for message in self.refused.values() for cause in causes_in(message))
        groups = {"the sample": endings, "the finished": finished, "refused for": dict(causes.most_common())}
        return [Figure(name, title, "schemas", [n]) for title, counts in groups.items() for name, n in counts.items()]


def measure(subject: Subject) -> Outcomes:
    schemas = sample(subject.schemas, subject.scaled(SAMPLE_SIZE))
    lm = subject.load_with_end_tokens()
    prompt = [{"role": "user", "content": REQUEST}] if lm.tokenizer.chat_template else f"{REQUEST}\n"
    engine, outcomes = lm.engine(BATCH_SIZE), Outcomes()
    names: dict[Reply, str] = {}
    for seed, (name, schema) in enumerate(schemas.items()):
        try:
            names[engine.add(prompt, MAX_NEW_TOKENS, seed=seed, schema=schema, **SAMPLING)] = name
        except UsageError as error:
            outcomes.refused[name] = str(error)
    while engine.has_work:
        for update in engine.step():
            if update.request.finish_reason:
                progress(f"{names[update.request]}: {update.request.finish_reason}")

    for reply, name in names.items():
        if reply.error:
            outcomes.failed[name] = str(reply.error)
        elif reply.finish_reason == "length":
            outcomes.cut[name] = reply.text
        elif objection := objection_to(reply.text, schemas[name]):
            outcomes.not_valid[name] = {"reply": reply.text, "objection": objection}
        else:
            outcomes.valid.append(name)
    return outcomes


def sample(folder: Path | None, size: int) -> dict[str, str]:
    """Draw files by a fixed seed, and return the text of each under its path in `folder`."""
    if folder is None:
        raise UsageError(
            "The schemas section needs a folder of JSON Schema files; clone github.com/guidance-ai/jsonschemabench, "
            "and pass --schemas jsonschemabench/data."
        )
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.json") if path.is_file())
    if not names:
        raise UsageError(f"{folder} holds no .json file; pass --schemas a folder of JSON Schema files.")
    chosen = random.Random(0).sample(names, min(size, len(names)))
    return {name: (folder / name).read_text(encoding="utf-8-sig", errors="replace") for name in chosen}


def objection_to(reply: str, schema_text: str) -> str | None:
    """Validate by the schema's own draft, with formats. A reply that can't be checked does not count as valid."""
    # The gpu section shares `report.py`, and has to run on a machine that lacks these packages.
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry

    schema = json.loads(schema_text)
    try:
        draft = validator_for(schema, default=Draft202012Validator)
        validator = draft(schema, format_checker=draft.FORMAT_CHECKER, registry=Registry())  # It fetches no $ref.
        error = next(validator.iter_errors(json.loads(reply)), None)
    except Exception as crash:  # A schema may hold anything, such as a pattern that Python's `re` refuses.
        return f"It could not be checked: {type(crash).__name__}: {crash}"
    return None if error is None else f"At {error.json_path}: {error.message}"


def causes_in(refusal: str) -> list[str]:
    """Return the keywords that a refusal lists, or else its first clause."""
    cause = refusal.removeprefix("The schema can't be enforced: ").splitlines()[0]
    if cause.startswith("Unimplemented keys"):
        return re.findall(r'"([^"]+)"', cause)
    return [re.split(r"[.:;] | \(", cause)[0]]
