"""The learner's own functions, gathered from their earlier notebooks for lesson 14."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from helpers.course.checking.checker import Checker
from helpers.course.definitions import define
from helpers.course.grading.lesson import hidden_line
from helpers.course.grading.scoring import Mark
from helpers.course.notice import Notice
from helpers.course.progress import NOT_FOUND, Standing, survey
from helpers.course.widgets.page import chip, join, paragraph, table
from helpers.course.workspace import working_folder
from helpers.errors import UsageError

WANTED = {
    "01_generation_loop": [
        *("next_token_logits", "to_probabilities", "keep_top_k", "keep_top_p"),
        *("generate_until", "cut_at_stop", "safe_to_show"),
    ],
    "02_batching": ["choose_pad_id", "left_pad", "cut_replies"],
    "03_chat_templates": ["encode_once", "end_token_ids"],
    "04_kv_cache": ["causal_mask", "attend", "rotate", "cached_attention"],
    "05_long_chats": ["reusable_prefix", "crop_cache", "first_kept_turn"],
}
REASONS = {
    "not yet": "it fails a check",
    "does not run": "its cell does not run",
    "stopped": "it loops for ever, or crashes",
    "passed": "it passes in its lesson, but not by itself: does it rely on a cell that defines nothing?",
}
"""Why the reference stands in, for each of the grader's statuses that doesn't say so by itself."""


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
        if all(part.why_not_yours == NOT_FOUND for part in self._parts.values()):
            summary = f"There is no lesson in {self._folder.resolve()}. Pass the folder that holds yours."
        return join(paragraph(summary), table(rows, ["lesson", "part", "whose", "why not yours"]))


def gather_parts(folder: str | Path = "..") -> Parts:
    """Take each part from the notebooks saved in `folder` if it earns its points there, and otherwise the reference."""
    if folder == "..":  # The lesson's own notebook may have been moved up or down.
        folder = working_folder() or folder
    try:
        by_lesson = {standing.lesson.name: standing for standing in survey(Path(folder), only=WANTED).standings}
    except UsageError as error:
        raise Notice(str(error)) from None
    parts = {name: _part(lesson, name, by_lesson.get(lesson)) for lesson, names in WANTED.items() for name in names}
    return Parts(parts, Path(folder))


def _part(lesson: str, name: str, standing: Standing | None) -> Part:
    check = Checker(lesson)
    if standing is None:
        return Part(lesson, check.exercises[name].reference, "lesson not handed out")
    if standing.work is None:
        return Part(lesson, check.exercises[name].reference, standing.status(name))
    passed = [other for other in WANTED[lesson] if standing.status(other) == "passed"]
    cells = standing.work.code
    tested_at = max((index for index, cell in enumerate(cells) if hidden_line(name) in cell), default=0)
    for code in (cells[:tested_at], cells):  # As in grading, a helper may stand below its use.
        namespace = define(passed, code, standing.work.path.name)
        for other in check.exercises.keys() - passed:  # Never called here: it may be a loop that doesn't end.
            namespace.pop(other, None)
        chosen, solved = check.choose([name], namespace)
        if name in solved or name not in passed:
            break
    return Part(lesson, chosen[name], "" if name in solved else _why_not(standing.marks[name]))


def _why_not(mark: Mark) -> str:
    """A remark opens with its cause, on one line. The start page has the rest."""
    if mark.remark and mark.status != "passed":
        return mark.remark.partition("\n")[0]
    return REASONS.get(mark.status, mark.status)
