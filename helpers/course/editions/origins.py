"""Which published cell each cell of a learner's notebook began as."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from helpers.course.editions.history import Version, digests
from helpers.course.grading.lesson import Lesson, grade_id, is_test
from helpers.course.grading.reading import Cell


@dataclass(frozen=True)
class Origin:
    version: Version
    is_extra: bool = False
    """Whether another cell stands for the version, since this cell is a duplicate or the lower half of a split."""


def origins(lesson: Lesson, theirs: Sequence[Cell]) -> dict[Cell, Origin]:
    """The cells that the learner added have no entry."""
    search = _Search(lesson, theirs)
    search.by_id()
    has_ids = any(cell.id in lesson.history.by_id for cell in theirs)
    search.by_text(has_ids)
    search.answers_by_name()
    if not has_ids:  # An editor has dropped or replaced them.
        search.by_likeness()
    search.lower_halves()
    return search.found


def is_outdated(lesson: Lesson, theirs: Sequence[Cell]) -> bool:
    """Whether a notebook has a cell of an earlier edition, or has its exercises in another order."""
    current = {version.lines for version in lesson.versions.values()}
    for cell, origin in origins(lesson, theirs).items():
        is_retired = origin.version.id not in lesson.versions
        is_old_text = digests(cell.source) == origin.version.lines and origin.version.lines not in current
        if is_retired or is_old_text:
            return True
    tests = [grade_id(cell) for cell in lesson.notebook.cells if is_test(cell)]
    their_tests = list(dict.fromkeys(cell.grade_id for cell in theirs if cell.grade_id in tests))
    return their_tests != sorted(their_tests, key=tests.index)


def closest(lines: Sequence[str], versions: Iterable[Version]) -> Version:
    """The version that is most like `lines`. Of equal ones, it is the last."""

    def likeness(version: Version) -> tuple[bool, float]:
        common = set(version.lines).intersection(lines)
        return version.lines == lines, len(common) / (len(version.lines) + len(lines) or 1)

    return max(reversed(list(versions)), key=likeness)


class _Search:
    """Each public method uses weaker evidence than the one before it, on the cells that are still unexplained."""

    def __init__(self, lesson: Lesson, theirs: Sequence[Cell]) -> None:
        self.found: dict[Cell, Origin] = {}
        self._lesson, self._theirs = lesson, theirs
        self._lines = {cell: digests(cell.source) for cell in theirs}
        self._taken: set[str] = set()  # The ids of the published cells that have been found.
        self._ids = {grade_id(cell): cell.id for cell in lesson.notebook.cells}

    def by_id(self) -> None:
        for cell in self._theirs:
            cell_id = self._ids.get(cell.grade_id, cell.id)
            if cell_id in self._lesson.history.by_id:
                self._accept(cell, self._closest(self._lines[cell], self._lesson.history.by_id[cell_id]))

    def by_text(self, has_ids: bool) -> None:
        for cell in self._unexplained():
            same = [version for version in self._lesson.history.versions if version.lines == self._lines[cell]]
            if cell.is_code and not cell.is_demo:  # A learner may well type `check(rotate)` in a cell of their own.
                same = [one for one in same if self._is_free(one) and not (has_ids and one.kind == "demo")]
            if same:
                self._accept(cell, self._closest(self._lines[cell], [*filter(self._is_free, same)] or same))

    def answers_by_name(self) -> None:
        for name in self._lesson.points:
            cell_id = self._ids.get(name)
            defining = [cell for cell in self._unexplained() if not cell.is_demo and cell.defines(name)]
            if cell_id and cell_id not in self._taken and defining:
                self._accept(defining[-1], self._lesson.versions[cell_id])

    def by_likeness(self) -> None:
        has_tags = any(cell.is_demo for cell in self._theirs)
        for cell in self._unexplained():
            kinds = ["demo"] if cell.is_demo else ["code", "test"] if has_tags else ["code", "test", "demo"]
            alike = [
                version
                for version in filter(self._is_free, self._lesson.history.versions)
                if version.kind in (kinds if cell.is_code else ["text"])
                and 2 * version.shared(self._lines[cell]) >= len(version.lines) > 0
            ]
            if alike:
                self._accept(cell, self._closest(self._lines[cell], alike))

    def lower_halves(self) -> None:
        for upper, cell in zip(self._theirs, self._theirs[1:], strict=False):
            if cell in self.found or upper not in self.found or cell.is_code != upper.is_code:
                continue
            origin, lines = self.found[upper], self._lines[cell]
            version = self._closest(self._lines[upper] + lines, self._lesson.history.by_id[origin.version.id])
            lacking = set(version.lines) - set(self._lines[upper])
            if version.kind in ("text", "demo", "code") and 2 * sum(line in lacking for line in lines) > len(lines):
                self.found[upper] = replace(origin, version=version)
                self._accept(cell, version)

    def _unexplained(self) -> list[Cell]:
        return [cell for cell in self._theirs if cell not in self.found and self._lines[cell]]

    def _is_free(self, version: Version) -> bool:
        return version.id not in self._taken

    def _closest(self, lines: tuple[str, ...], versions: list[Version]) -> Version:
        """Prefer an earlier version unless an edited cell has a line that only the current version has.

        `update` keeps a cell of the current version whole, so a wrong guess would leave old text in the lesson.
        """
        earlier = [version for version in versions if version != self._lesson.versions.get(version.id)]
        current = [version for version in versions if version not in earlier]
        best = closest(lines, [*earlier, *current])
        if best in earlier or best.lines == lines:
            return best
        evidence = set(best.lines).intersection(lines)
        rivals = [version for version in earlier if version.id == best.id and evidence.issubset(version.lines)]
        return closest(lines, rivals) if rivals else best

    def _accept(self, cell: Cell, version: Version) -> None:
        self.found[cell] = Origin(version, is_extra=not self._is_free(version))
        self._taken.add(version.id)
