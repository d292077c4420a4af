"""The learner's own functions, gathered from their earlier notebooks for lesson 14."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from helpers.course.checking.checker import Checker
from helpers.course.definitions import define
from helpers.course.lessons import lesson_names
from helpers.course.notice import Notice
from helpers.course.progress import Standing, standings
from helpers.course.widgets.page import chip, join, paragraph, table
from helpers.errors import UsageError

WANTED = {
    "01_generation_loop": [
        *("next_token_logits", "to_probabilities", "keep_top_k", "keep_top_p"),
        *("generate_until", "cut_at_stop", "safe_to_show"),
    ],
    "02_batching": ["choose_pad_id", "left_pad", "cut_replies"],
    "03_chat_templates": ["encode_once", "end_token_ids"],
    "04_kv_cache": ["rotate", "causal_mask", "attend", "cached_attention"],
    "05_long_chats": ["reusable_prefix", "crop_cache", "first_kept_turn"],
}


@dataclass(frozen=True)
class Part:
    lesson: str
    function: Callable[..., Any]
    why_not_yours: str


class Parts:
    """Has each function as an attribute. Shown, it says whose each is."""

    def __init__(self, parts: dict[str, Part], folder: Path) -> None:
        vars(self).update({name: part.function for name, part in parts.items()})
        self._parts, self._folder = parts, folder

    @property
    def whose(self) -> dict[str, str]:
        return {
            name: f"reference ({part.why_not_yours})" if part.why_not_yours else "yours"
            for name, part in self._parts.items()
        }

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {whose}" for name, whose in self.whose.items())

    def _repr_html_(self) -> str:
        rows = [
            (part.lesson, name, chip("reference", "orange"), part.why_not_yours)
            if part.why_not_yours
            else (part.lesson, name, chip("yours", "blue"), "")
            for name, part in self._parts.items()
        ]
        own = sum(not part.why_not_yours for part in self._parts.values())
        summary = f"{own} of {len(rows)} parts are yours, from the notebooks saved in {self._folder.resolve().name}/."
        return join(paragraph(summary), table(rows, ["lesson", "part", "whose", "why not yours"]))


def gather_parts(folder: str | Path = "..") -> Parts:
    """Take each part from the notebooks saved in `folder` if it earns its points there, and otherwise the reference."""
    try:
        found = standings(Path(folder), [lesson for lesson in WANTED if lesson in lesson_names()])
    except UsageError as error:
        raise Notice(str(error)) from None
    by_lesson = {standing.lesson.name: standing for standing in found}
    parts: dict[str, Part] = {}
    for lesson in WANTED:
        parts |= _parts_of(lesson, by_lesson.get(lesson))
    return Parts(parts, Path(folder))


def _parts_of(lesson: str, standing: Standing | None) -> dict[str, Part]:
    statuses = {name: standing.status(name) if standing else "lesson not handed out" for name in WANTED[lesson]}
    passed = [name for name, status in statuses.items() if status == "passed"]
    namespace = define(passed, standing.code, standing.path.name) if standing and passed else {}
    for name in statuses.keys() - passed:  # Never called here: it may be a loop that doesn't end.
        namespace.pop(name, None)
    chosen, solved = Checker(lesson).choose(statuses, namespace)
    reasons = {"not yet": "it fails a check", "passed": "it needs a cell that is not a definition, or is redefined"}
    return {
        name: Part(lesson, chosen[name], "" if name in solved else reasons.get(status, status))
        for name, status in statuses.items()
    }
