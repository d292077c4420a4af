"""How an answer is judged. What is asked of it, lesson by lesson, is in `helpers.course.checks`."""

from helpers.course.checking.compare import ANY
from helpers.course.checking.exercise import (
    Case,
    Exercise,
    Mistake,
    Mistakes,
    Unmet,
    mistake,
    require,
    require_tensor,
    strictly,
)
from helpers.course.checking.watch import unwatched

__all__ = [
    "ANY",
    "Case",
    "Exercise",
    "Mistake",
    "Mistakes",
    "Unmet",
    "mistake",
    "require",
    "require_tensor",
    "strictly",
    "unwatched",
]
