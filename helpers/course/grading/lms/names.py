"""How each platform names the files in its bulk download.

The Canvas and Moodle patterns follow those platforms' source: `lib/content_zipper.rb` and
`mod/assign/classes/downloader.php`.
"""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

CANVAS = re.compile(r"(?P<name>.+?)_(?P<late>(?:LATE|late)_)?(?P<number>\d+)_(?P<serial>\d+)_(?P<file>.+)")
ANONYMOUS_CANVAS = re.compile(r"(?P<late>LATE_)?(?P<name>anon)_(?P<number>[A-Za-z0-9]{5})_(?P<serial>\d+)_(?P<file>.+)")
MOODLE = re.compile(r"(?P<name>.+?)_(?P<number>\d+)_assignsubmission_[a-z]+_?(?P<file>.*)")
BLACKBOARD = re.compile(r"(?P<title_and_user>.+_.+?)_attempt_(?P<time>\d{4}(?:-\d\d){5})(?:_(?P<file>.+)|\.txt)")

PARTICIPANT = re.compile(
    r"(participant|partecipant|partaide|teilnehmer|deelnemer|delta[gk][ae]re?|osallistuja|uczestnik|účastník"
    r"|résztvevő|katılımcı|участник|учасник|参加者|参与者|參與者|참여자)(e|a|[ /:*_-]*in|\(e\))?",
    re.IGNORECASE,
)
"""What Moodle calls a student whose name it hides, in its commoner languages."""

Platform = Literal["canvas", "moodle", "blackboard", "folder"]


@dataclass(frozen=True)
class Sender:
    """Who handed a file in, as its download says. "folder" stands for a name that the instructor or nbgrader chose."""

    name: str
    platform: Platform = "folder"
    number: str = ""
    """Canvas gives a student one number for good. Moodle, and Canvas when it hides names, give one each assignment."""

    @property
    def handle(self) -> str:
        """What the instructor sees in the download, and types to mean this sender."""
        return f"{self.name}_{self.number}" if self.number else self.name

    @property
    def anonymous(self) -> bool:
        if self.platform == "moodle":
            return PARTICIPANT.fullmatch(self.name) is not None
        return self.platform == "canvas" and self.name == "anon"


def platform_match(name: str) -> tuple[Platform, re.Match[str]] | None:
    """Canvas's pattern is tried last, since it is the loosest: a Blackboard title that ends in a number fits it too."""
    patterns: list[tuple[Platform, re.Pattern[str]]] = [
        ("moodle", MOODLE),
        ("canvas", ANONYMOUS_CANVAS),
        ("blackboard", BLACKBOARD),
        ("canvas", CANVAS),
    ]
    for platform, pattern in patterns:
        if match := pattern.fullmatch(name):
            return platform, match
    return None


def tidy(name: str) -> str:
    """Give each accent one spelling, and drop the control characters that a terminal would obey."""
    text = unicodedata.normalize("NFC", name.encode(errors="replace").decode())
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).strip()
