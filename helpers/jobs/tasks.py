"""What a row asks for: its prompt, and its own settings laid over the job's."""

import json
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from helpers.errors import UsageError
from helpers.jobs.cells import read_cell
from helpers.jobs.rows import EXAMPLE, Row
from helpers.jobs.settings import Settings
from helpers.openai_format.requests import CONSTRAINTS, is_chat, read_body, read_options
from helpers.options import Options
from helpers.scoring import Score, score
from helpers.text.templates import Template

KEPT_OPTIONS = 64
"""Rows with the same settings share one `Options`, so that a schema is compiled once."""


@dataclass(frozen=True)
class Task:
    prompt: Any
    max_new_tokens: int
    seed: int | None
    has_own_seed: bool
    keywords: dict[str, Any]
    """The keyword arguments of `Options`."""
    continuations: Any = None
    """If the row has these, they are scored and nothing is generated."""


class TaskReader:
    """Loads the model, and checks the job's own settings. Threads may share one."""

    def __init__(self, settings: Settings, device: str | None) -> None:
        self.settings = settings
        self.lm, self._draft = settings.load(device)
        self._template = Template(self.lm.tokenizer, settings.template)
        self._cached_options = lru_cache(KEPT_OPTIONS)(self._make_options)
        self.options(settings.keywords())

    def read(self, row: Row) -> Task:
        if row.unreadable:
            raise UsageError(row.unreadable)
        continuations = None
        if row.style == "openai":
            prompt, own = read_body(row.fields.get("body"), is_chat(row.fields.get("url")))
        else:
            prompt = _prompt(_values(row, ["prompt", "messages"]))
            fields = _values(row, [] if row.style == "format 1" else self.settings.row_settings)
            own, continuations = read_options(fields), fields.get("continuations")
        keywords = _overlay(self.settings.keywords(), own)
        max_new_tokens = keywords.pop("max_new_tokens", self.settings.max_new_tokens)
        seed = keywords.pop("seed", self.settings.seed)
        return Task(prompt, max_new_tokens, seed, "seed" in own, keywords, continuations)

    def options(self, keywords: dict[str, Any]) -> Options:
        return self._cached_options(json.dumps(keywords))

    def check(self, task: Task) -> None:
        """Raise the error that the task would get, without running the model if it generates."""
        if task.continuations is None:
            self.options(task.keywords).start(task.prompt, task.max_new_tokens, task.seed)
        else:
            self.score(task)

    def optional_fields(self) -> frozenset[str]:
        """The fields that some answers of this job may have, and others not."""
        return frozenset({"reasoning", "tool_calls"} | {"logprobs"} & set(self.settings.row_settings))

    def encode(self, task: Task) -> list[int]:
        return self._prompt_options(task).encode(task.prompt)

    def score(self, task: Task) -> list[Score]:
        if not (isinstance(task.continuations, list) and task.continuations):
            raise UsageError(f'continuations is {task.continuations!r:.60}; pass a list, such as [" yes", " no"].')
        return score(self.lm.backend, self._prompt_options(task).template, task.prompt, task.continuations)

    def _prompt_options(self, task: Task) -> Options:
        """Only the options that shape the prompt, so that no constraint is compiled."""
        return self.options({name: task.keywords[name] for name in ("tools", "template_args")})

    def _make_options(self, keywords: str) -> Options:
        return Options(self.lm.backend, self._template, draft=self._draft, **json.loads(keywords))


def _values(row: Row, names: list[str]) -> dict[str, Any]:
    """Return those of the fields that are set. pandas writes a missing value as NaN."""
    values = {}
    for name in names:
        value = row.fields.get(name)
        if row.has_cells and isinstance(value, str):
            value = read_cell(name, value)
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            values[name] = int(value) if isinstance(value, float) and value.is_integer() and value < 2**53 else value
    return values


def _prompt(fields: dict[str, Any]) -> Any:
    if not fields:
        raise UsageError(f'the row has neither "prompt" nor "messages"; fill one in, as in {EXAMPLE}.')
    if len(fields) > 1:
        raise UsageError('the row has both "prompt" and "messages"; keep the one to answer, and rename the other.')
    if isinstance(fields.get("messages"), str):
        raise UsageError('"messages" is a string; pass a list of messages, or call the field "prompt".')
    return next(iter(fields.values()))


def _overlay(job: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A row's constraint replaces the job's constraint and the job's stops, since a reply can't have both."""
    keywords = dict(job)
    if own.keys() & set(CONSTRAINTS):
        keywords |= dict.fromkeys(CONSTRAINTS)
    if any(own.get(name) is not None for name in CONSTRAINTS):
        keywords |= {"stop": [], "stop_ids": []}
    keywords |= own
    if job["template_args"] and isinstance(own.get("template_args"), dict):
        keywords["template_args"] = job["template_args"] | own["template_args"]
    return keywords
