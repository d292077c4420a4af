"""The files of an autograder's zip, as Gradescope unpacks them into /autograder/source."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from helpers.course.grading.process import Limits

COURSE = Path("course")  # A bundle with the one lesson, which setup.sh installs.
SOLUTIONS = Path("solutions")  # Every lesson, solved: to recognise uploads, and to test the autograder itself.
SETTINGS = Path("settings.json")


@dataclass(frozen=True)
class Settings:
    lesson: str
    seed: str
    limits: Limits
    visibility: str = "visible"
    """When students see their marks, in Gradescope's words."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"limits": Limits(**fields["limits"])})
