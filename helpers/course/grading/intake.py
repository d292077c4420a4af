"""Taking in a download: every notebook is kept, and a receipt says whether it counts."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from helpers.course.grading import linking
from helpers.course.grading.archive import keep
from helpers.course.grading.receipts import Hold, Receipt, counting, is_outdated
from helpers.course.grading.records import Records
from helpers.course.grading.sorting import Sorted
from helpers.course.grading.students import Account
from helpers.course.grading.uploads import Upload
from helpers.errors import UsageError


@dataclass
class Intake:
    records: Records
    source: Path
    lessons: Sequence[str]
    """The lessons that the download is for."""
    others_too: bool
    """Whether a file for another lesson may count, if it replaces no mark. It is False under `--lesson`."""
    file_times: bool | None
    """None leaves each upload's time as an earlier run set it."""
    hand_marked: Collection[tuple[str, str]]
    """The (student, lesson) pairs with a manual mark."""
    doubted: Collection[str]
    """The accounts that may be a namesake's."""
    taken: list[Receipt] = field(default_factory=list)
    """The receipts of this download's files, new or not."""

    def take(self, files: Sequence[Sorted]) -> None:
        by_account = defaultdict(list)
        for file in sorted(files, key=lambda file: file.upload.order):
            by_account[file.upload.sender.handle].append(file)
        for handle, own in by_account.items():
            for file in own:
                if file.is_notebook or not _lessons_among(own):  # A stray PDF beside a notebook is of no interest.
                    self._take(self.records.register.accounts[handle], file, own)
        self._unmask()

    def _take(self, account: Account, file: Sorted, own: list[Sorted]) -> None:
        """`own` are all of the account's files in this download."""
        upload = file.upload
        earlier = self.records.receipts_of(account.student)
        known = self._seen_before(account, file, own, earlier)
        receipt = known or self._new_receipt(account, file, earlier)
        receipt.marked_late, receipt.feedback_prefix = upload.marked_late, upload.feedback_prefix
        if self.file_times is not None or upload.stamped:
            receipt.time = self._time(upload)
        if file.digest:
            receipt.path = receipt.path or keep(self.records.root, account.handle, receipt.lesson, upload.read())

        meant_for = self._meant_for(file, _lessons_among(own))
        left_from_last_week = known and known.source == str(self.source) and not file.problem
        if file.lesson in meant_for or not left_from_last_week:
            receipt.meant_for = sorted({*receipt.meant_for, *meant_for})

        if known is None:
            self.records.receipts.append(receipt)
        # A file for another lesson is judged on each run, since this run may be the one that asks for its lesson.
        if not file.problem and (known is None or known.held == "other lesson"):
            receipt.held = self._hold(account, receipt, file, own, earlier)
            if not receipt.held:
                self.records.accept(receipt)
        self.taken.append(receipt)

    def _meant_for(self, file: Sorted, handed_in: set[str]) -> list[str]:
        """A file that is none of the expected lessons explains their rows, unless its sender has a file that is."""
        expected = [file.upload.assignment] if file.upload.assignment else list(self.lessons)
        if file.lesson in expected:
            return [str(file.lesson)]
        if file.problem and not file.lesson:
            return [lesson for lesson in expected if lesson not in handed_in] or expected
        return [] if handed_in & set(expected) else expected

    def _seen_before(self, account: Account, file: Sorted, own: list[Sorted], earlier: list[Receipt]) -> Receipt | None:
        upload = file.upload
        versions = [one for one in earlier if one.account == account.handle and one.lesson == (file.lesson or "")]
        for receipt in reversed(versions):
            same_file = (receipt.digest, receipt.problem) == (file.digest, file.problem)
            same_attempt = receipt.serial == upload.serial and (not upload.stamped or receipt.order == upload.order)
            if same_file and same_attempt:
                newest = max(versions, key=lambda version: version.order)
                return None if self._went_back(upload, newest, own) else receipt
        return None

    def _went_back(self, upload: Upload, newest: Receipt, own: list[Sorted]) -> bool:
        """Whether a student has put an earlier version in place of their newest. A copied folder only looks newer."""
        trusted_time = upload.sender.platform == "moodle" or newest.source == str(self.source)
        return trusted_time and not upload.serial and upload.order > newest.order and not _is_among(newest, own)

    def _new_receipt(self, account: Account, file: Sorted, earlier: Sequence[Receipt]) -> Receipt:
        upload = file.upload
        times = [one.time for one in earlier if one.digest == file.digest and one.order == upload.order]
        return Receipt(
            account=account.handle,
            filename=upload.filename,
            lesson=file.lesson or "",
            meant_for=[],
            digest=file.digest,
            problem=file.problem,
            source=str(self.source),
            order=upload.order,
            time=times[-1] if times else None,
            secret=upload.secret,
            collected=self.source == self.records.root / "submitted",
        )

    def _hold(
        self, account: Account, receipt: Receipt, file: Sorted, own: list[Sorted], earlier: list[Receipt]
    ) -> Hold:
        upload, current = file.upload, counting(earlier, receipt.lesson)
        if upload.assignment:
            wanted = receipt.lesson == upload.assignment and (self.others_too or receipt.lesson in self.lessons)
        else:
            wanted = receipt.lesson in self.lessons or self._is_extra_work(account, file, _lessons_among(own), current)
        if not wanted:
            return "other lesson"
        by_hand = upload.sender.platform == "folder" and not upload.stamped
        replacement = by_hand and not (current and _is_among(current, own))
        if is_outdated(receipt, replacement, earlier):
            return "older"
        return "namesake" if by_hand and account.handle in self.doubted else ""

    def _is_extra_work(self, account: Account, file: Sorted, handed_in: set[str], current: Receipt | None) -> bool:
        """Whether a file for another lesson than the rest of its download can be graded without asking."""
        replaces_a_mark = current is not None or (account.student, file.lesson) in self.hand_marked
        if not self.others_too or file.blank or replaces_a_mark:
            return False
        if file.upload.sender.platform == "folder":
            return True
        # On a platform, last week's lesson slipped into this week's upload would escape being late.
        had_a_download = any(file.lesson in other.lessons for other in self.records.register.accounts.values())
        return bool(handed_in & set(self.lessons)) and not had_a_download

    def _time(self, upload: Upload) -> float | None:
        """The times in a Canvas zip are those of the download. Canvas says in the name whether a file is late."""
        by_file = self.file_times and upload.sender.platform != "canvas"
        return upload.stamped or (upload.modified if by_file else None)

    def _unmask(self) -> None:
        """Once names are revealed, a download repeats Canvas's attachment numbers, or Moodle's participant numbers."""
        accounts = self.records.register.accounts
        named: dict[tuple[object, ...], Account] = {}
        anonymous: dict[tuple[object, ...], Account] = {}
        for receipt in self.records.receipts:
            account = accounts[receipt.account]
            for key in _assignment_keys(account, receipt):
                (anonymous if account.sender.anonymous else named)[key] = account
        for key, account in anonymous.items():
            if key in named:
                linking.unmask(self.records.register, account, named[key])


def _lessons_among(files: list[Sorted]) -> set[str]:
    return {str(file.lesson) for file in files if not file.problem}


def _is_among(receipt: Receipt, files: list[Sorted]) -> bool:
    return any(file.digest == receipt.digest for file in files)


def _assignment_keys(account: Account, receipt: Receipt) -> Iterator[tuple[object, ...]]:
    if receipt.serial:
        yield "canvas", receipt.serial, receipt.digest
    if account.sender.platform == "moodle":
        yield from (("moodle", account.sender.number, lesson) for lesson in account.lessons)


def release_settled(records: Records) -> None:
    """Let the uploads count that waited for the instructor to say whose they are."""
    for receipt in list(records.receipts):
        if receipt.held == "namesake" and records.register.accounts[receipt.account].settled:
            records.accept(receipt)


def use(records: Records, path: Path) -> Receipt:
    """Make a kept upload the one that counts, as `--use` asks."""
    wanted = {path.resolve(), (records.root / path).resolve()}
    found = [one for one in records.receipts if one.path and (records.root / one.path).resolve() in wanted]
    if not found:
        raise UsageError(f"--use {path} is no upload that has been kept; name a file in {records.root / 'uploads'}.")
    if found[-1].problem:
        raise UsageError(f"--use {path} can't be graded. {found[-1].problem}")
    records.accept(found[-1])
    return found[-1]
