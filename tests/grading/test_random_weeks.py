"""Random weeks, graded in any order and again: nobody's mark changes but by their own upload.

The machine plays the platform, and so knows whose each file is. `grade` sees only the downloads and the exports.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from tests.grading.term import ANSWERS, POINTS, Term, moodle

PEOPLE = [("Wei", "Wang"), ("Wei", "Wang"), ("Li", "Wei"), ("Wei", "Li"), ("Jose", "Paz"), ("José", "Paz")]
LESSONS = list(ANSWERS)
ACTIONS = ["work"] * 5 + ["wrong lesson", "damaged"]
# Hypothesis favours small values, and its few examples would be weeks in which nobody hands in.
chances = st.randoms(use_true_random=True)


@dataclass(frozen=True)
class Download:
    path: Path
    lesson: str
    marks: dict
    """For each person with a readable notebook of the lesson: the upload's serial number, and its points."""


class Weeks(RuleBasedStateMachine):
    def __init__(self, home, platform, with_export):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.term, self.platform, self.with_export = Term(home, Path(self.folder.name)), platform, with_export
        self.downloads, self.serial = [], 0
        self.expected = {}  # By (person, lesson): the latest upload that has been graded.
        self.notebooks, self.owners = {}, {}

    def teardown(self):
        self.folder.cleanup()

    def number(self, person, lesson):
        return 1000 + person if self.platform == "canvas" else 100 * LESSONS.index(lesson) + 100 + person

    def filename(self, person, lesson):
        (first, last), number = PEOPLE[person], self.number(person, lesson)
        if self.platform == "canvas":
            return f"{last}{first}_{number}_{self.serial}_x.ipynb".lower()
        return moodle(f"{first} {last}", number)

    def export(self, lesson):
        if self.platform == "canvas":
            lines = [f"Student,ID,SIS Login ID,Section,{','.join(f'{name} (1)' for name in LESSONS)}"]
            lines += [f'"{last}, {first}",{1000 + n},user{n},A,,,' for n, (first, last) in enumerate(PEOPLE)]
        else:
            lines = ["Identifier,Full name,Email address,Status,Grade,Maximum grade"]
            for n, name in enumerate(map(" ".join, PEOPLE)):
                lines.append(f"Participant {self.number(n, lesson)},{name},{n}@example.org,,,{POINTS[lesson]}")
        return self.term.table("\n".join(lines))

    @initialize(chance=chances)
    def two_weeks_are_graded_in_any_order(self, chance):
        for lesson in LESSONS[:2]:
            self.a_week_passes(lesson, chance)
        for download in chance.sample(self.downloads, len(self.downloads)):
            self.grade_one(download)

    @rule(lesson=st.sampled_from(LESSONS), chance=chances)
    def a_week_passes(self, lesson, chance):
        """Half of the class is on time. A second download has the others, and two second attempts."""
        people = chance.sample(range(len(PEOPLE)), len(PEOPLE))
        half = len(people) // 2
        self.hand_in(lesson, people[:half], chance)
        self.hand_in(lesson, people[half - 2 :], chance)

    def hand_in(self, lesson, people, chance):
        """Fewer students hand in the wrong lesson than the right one, or the download would be for that lesson."""
        files, marks, notebooks = {}, {}, []
        actions = chance.choices(ACTIONS, k=len(people))
        spare_votes = actions.count("work") - 1
        for person, action in zip(people, actions, strict=True):
            self.serial += 1
            points = chance.randint(1, 7)
            if action == "work":
                marks[person] = (self.serial, points & POINTS[lesson] or 1)
                data = self.term.work(lesson, marks[person][1])
            elif action == "wrong lesson" and spare_votes > 0:
                spare_votes -= 1
                data = self.term.work(LESSONS[LESSONS.index(lesson) - 1], points)
            elif action == "damaged":
                data = self.term.work(lesson)[:-40]
            else:
                continue
            files[self.filename(person, lesson)], self.owners[data] = data, (person, self.serial)
            notebooks.append(data)
        if marks:
            self.downloads.append(Download(self.term.zip(files), lesson, marks))
            self.notebooks[self.downloads[-1].path] = notebooks

    @precondition(lambda self: self.downloads)
    @rule(chance=chances)
    def grade(self, chance):
        self.grade_one(chance.choice(self.downloads))

    def grade_one(self, download):
        kept, before = self.term.kept(), dict(self.expected)
        export = self.export(download.lesson) if self.with_export else None
        said = self.term.grade(download.path, gradebook=export)
        for person, upload in download.marks.items():
            self.expected[person, download.lesson] = max(upload, self.expected.get((person, download.lesson), upload))

        assert self.term.kept() >= kept | set(self.notebooks[download.path]), "an upload was destroyed"
        assert self.marks() == self.expected
        for key, (_, points) in self.expected.items():
            if key in before and before[key][1] != points:
                assert f"{key[1]}: {before[key][1]} -> {points}, because the upload" in said
        if before == self.expected:
            assert said.endswith("No mark changed.")
        if export:
            column = 4 + LESSONS.index(download.lesson) * (self.platform == "canvas")
            uploads = [self.expected.get((person, download.lesson)) for person in range(len(PEOPLE))]
            assert [row[column] for row in self.term.uploaded()[1:]] == [str(one[1]) if one else "" for one in uploads]

    def marks(self):
        """Each graded row's upload and points, by the person whose notebook it holds. No row mixes two people."""
        marks, people_in_row = {}, {}
        for lesson in LESSONS:
            for student, row in self.term.rows(lesson).items():
                if row["status"].startswith("graded"):
                    notebook = self.term.out / "submitted" / row["nbgrader_id"] / lesson / f"{lesson}.ipynb"
                    person, serial = self.owners[notebook.read_bytes()]
                    assert (person, lesson) not in marks, "one person has two marks for a lesson"
                    marks[person, lesson] = (serial, float(row["score"]))
                    people_in_row.setdefault(student, set()).add(person)
        if self.with_export or self.platform == "canvas":
            assert sorted(map(len, people_in_row.values())) == [1] * len({person for person, _ in marks})
        else:  # With names alone, namesakes who never hand in the same lesson can't be told apart.
            assert all(len({PEOPLE[person] for person in people}) == 1 for people in people_in_row.values())
        return marks


@pytest.mark.slow
@pytest.mark.parametrize("with_export", [True, False], ids=["with export", "names alone"])
@pytest.mark.parametrize("platform", ["canvas", "moodle"])
def test_nobodys_mark_changes_but_by_their_own_upload(platform, with_export, home):
    few = settings(max_examples=5, stateful_step_count=7, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Weeks(home, platform, with_export), settings=few)
