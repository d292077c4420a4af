"""Every file that has been handed in, and which of a student's files counts for a lesson."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Hold = Literal["", "older", "other lesson", "namesake"]


@dataclass
class Receipt:
    """One upload. A receipt is never deleted, and neither is the copy of the file that it points to."""

    account: str
    filename: str
    lesson: str
    """The lesson that the file is. It is empty if that can't be told."""
    meant_for: list[str]
    """The lessons whose row the file explains. They differ from `lesson` if it is the wrong one, or can't be read."""
    digest: str = ""
    path: str = ""
    """The copy in uploads/, relative to the course's folder."""
    problem: str = ""
    """Why the file can't be graded."""
    held: Hold = ""
    """Why a file that could be graded does not count."""
    source: str = ""
    """The folder or zip that it came from."""
    order: list[float] = field(default_factory=lambda: [0, 0, 0])
    """As in `Upload.order`."""
    time: float | None = None
    marked_late: bool = False
    feedback_prefix: str = ""
    secret: str = ""
    collected: bool = False
    """Whether nbgrader's exchange put it in submitted/."""

    @property
    def serial(self) -> float:
        return self.order[0]

    @property
    def is_extra(self) -> bool:
        """Whether the file came in a download for another lesson."""
        return self.lesson not in self.meant_for


def counting(receipts: Iterable[Receipt], lesson: str) -> Receipt | None:
    """Of one student's receipts, in the order in which they were accepted, the last one counts."""
    accepted = [one for one in receipts if one.lesson == lesson and not one.problem and not one.held]
    return accepted[-1] if accepted else None


def is_outdated(receipt: Receipt, replacement: bool, earlier: list[Receipt]) -> bool:
    """Whether a student's `earlier` receipts hold a newer upload, as when the first zip is graded after a late one.

    `replacement` says that the instructor put the file in a folder, without the one that counts so far. Its time is
    then only that of an email's attachment or of a copy.
    """
    current = counting(earlier, receipt.lesson)
    if current is None or current.is_extra:
        return False
    versions = [one for one in earlier if one.lesson == receipt.lesson and one.held in ("", "older")]
    versions = [one for one in versions if not one.problem and not one.is_extra]
    if receipt.serial and any(one.serial > receipt.serial for one in versions):
        return True
    if receipt.serial and current.serial:
        return False
    if receipt.digest != current.digest and receipt.digest in {one.digest for one in versions}:
        handed_in_again = receipt.account == current.account and receipt.order > current.order
        return not handed_in_again
    replaces_a_download = current.feedback_prefix or current.serial
    if replacement and (replaces_a_download or current.source == receipt.source):
        return False
    return not receipt.serial and not current.serial and current.order > receipt.order
