"""The course around the library: checks, widgets, the learner's working copy, and grading."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from helpers.course.checking.checker import Checker


def checker(lesson: str) -> "Checker":
    """Return the `check` function of a lesson, such as "02_batching". A lesson's setup cell calls this."""
    from helpers.course.checking.checker import Checker
    from helpers.course.notebook import guide_learner

    guide_learner(lesson)
    return Checker(lesson)
