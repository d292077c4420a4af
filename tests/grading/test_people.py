"""Who is who: nobody is merged or split on a guess, and what is ambiguous is asked about once."""

import shlex

import pytest

from helpers.errors import UsageError
from tests.grading.term import ONE, THREE, TWO, moodle

pytestmark = pytest.mark.slow

WEIS = "Name,Email\nWei Wang,wei1@example.org\nWei Wang,wei2@example.org\n"
CANVAS = """\
Student,ID,SIS User ID,SIS Login ID,Section
    Points Possible,,,,
"Evans, Eve",1005,s5,eevans,A
"Roy, Bob",1006,s6,broy,A
"Student, Test",1999,,0123456789abcdef0123456789abcdef01234567,A
"""


def options(said):
    """The answers that a run offered, as a shell would pass them."""
    return [shlex.split(line.partition("   (")[0])[1] for line in said.splitlines() if line.startswith("    --who")]


@pytest.mark.slow
def test_a_moodle_student_is_one_student_though_each_week_has_its_own_numbers(term):
    term.grade(term.zip({moodle("Li Wei", 1): term.work(), moodle("Wei Li", 2): term.work(ONE, 1)}))
    said = term.grade(term.zip({moodle("Li Wei", 2): term.work(TWO, 2), moodle("Wei Li", 1): term.work(TWO)}))
    assert (term.scores(ONE), term.scores(TWO)) == ({"Li Wei": 7, "Wei Li": 1}, {"Li Wei": 2, "Wei Li": 3})
    assert not options(said)


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "scores"), [(1, {"Wei Wang": 7, "Wei Wang_78": 1}), (0, {"Wei Wang": 1})])
def test_moodle_namesakes_in_two_zips_stay_two_until_the_instructor_says(answer, scores, term):
    first, second = (term.zip({moodle("Wei Wang", n): term.work(ONE, points)}) for n, points in [(77, 7), (78, 1)])
    term.grade(first)
    offered = options(term.grade(second))
    assert term.scores() == {"Wei Wang": 7, "Wei Wang_78": 1}
    assert offered == ["Wei Wang_78=Wei Wang_77", "Wei Wang_78=new"]
    term.grade(second, who=[offered[answer]])
    for download in (first, second):
        assert not options(term.grade(download)) and term.scores() == scores
    with term.gradebook() as book:
        assert {student.id for student in book.students} == scores.keys()


@pytest.mark.slow
def test_a_namesake_who_turns_up_later_puts_an_earlier_link_in_doubt(term):
    term.grade(term.zip({moodle("Wei Wang", 77): term.work()}))
    term.grade(term.zip({moodle("Wei Wang", 301): term.work(TWO, 1)}))
    term.mark_by_hand("Wei Wang", "last", 1.5, TWO)
    late = term.zip({moodle("Wei Wang", 78): term.work(ONE, 2)})
    assert "Wei Wang_301=Wei Wang_78" in options(term.grade(late))
    assert "may be a namesake's" in term.rows(TWO)["Wei Wang"]["status"]
    said = term.grade(late, who=["Wei Wang_78=new", "Wei Wang_301=Wei Wang_78"])
    assert term.scores(TWO) == {"Wei Wang": 0, "Wei Wang_78": 2.5}, "the manual mark goes with the notebook"
    assert "2.5 -> no mark" in said and "no mark -> 2.5" in said and not options(said)


@pytest.mark.slow
def test_namesakes_on_the_roster_are_not_paired_by_order(term):
    week = term.zip({moodle("Wei Wang", 77): term.work(), moodle("Wei Wang", 78): term.work(ONE, 1)})
    said = term.grade(week, roster=term.table(WEIS))
    assert all("ambiguous on the roster" in row["status"] for row in term.rows().values())
    assert "Wei Wang_77=wei2@example.org" in options(said)
    for first, second in [(2, 1), (1, 2)]:  # The second answer corrects the first.
        term.grade(week, who=[f"Wei Wang_77=wei{first}@example.org", f"Wei Wang_78=wei{second}@example.org"])
        assert not options(term.grade(week, roster=term.table(WEIS)))
        assert {name: row["roster"][11:15] for name, row in term.rows().items()} == {
            "Wei Wang_77": f"wei{first}",
            "Wei Wang_78": f"wei{second}",
        }

    week_2 = term.zip({moodle("Wei Wang", 301): term.work(TWO)})
    term.grade(week_2)
    assert term.scores(TWO) == {"Wei Wang_77": 0, "Wei Wang_78": 0, "Wei Wang": 3}
    term.grade(week_2, who=["Wei Wang_301=wei2@example.org"])
    assert term.scores(TWO) == {"Wei Wang_77": 0, "Wei Wang_78": 3}


def test_one_name_twice_on_a_bare_roster_is_ambiguous(term):
    week = term.folder({"Wei Wang/x.ipynb": term.work()})
    offered = options(term.grade(week, roster=term.table("Name\nWei Wang\nWei Wang\n")))
    term.grade(week, who=[offered[1]])
    assert sorted(term.scores().values()) == [0, 7] and "#2" in term.rows()["Wei Wang"]["roster"]


def test_a_canvas_number_does_not_beat_a_name_on_a_roster_of_other_ids(term):
    week = term.zip({"evanseve_1005_1_x.ipynb": term.work()})
    said = term.grade(week, roster=term.table("id,name\n1005,Bob Roy\n2000,Eve Evans\n"))
    assert "ambiguous on the roster" in term.rows()["evanseve_1005"]["status"]
    term.grade(week, who=[options(said)[1]])
    assert term.scores() == {"Bob Roy": 0, "evanseve_1005": 7}


@pytest.mark.parametrize("roster", [None, CANVAS], ids=["no roster", "Canvas's export"])
def test_a_replacement_in_a_folder_updates_her_row(roster, term):
    week = term.zip({"evanseve_LATE_1005_1_x.ipynb": term.work(ONE, 1), "roybob_1006_2_x.ipynb": term.work(ONE, 2)})
    term.grade(week, roster=roster and term.table(roster))
    said = term.grade(term.folder({"Eve Evans/x.ipynb": term.work()}))
    assert "evanseve_1005, 90_toy: 1 -> 7" in said and "from Eve Evans" in said
    term.grade(week)
    assert term.scores() == {"evanseve_1005": 7, "roybob_1006": 2} and term.rows()["evanseve_1005"]["late"] == "yes"


@pytest.mark.slow
def test_a_folder_whose_name_two_students_have_replaces_neithers_mark(term):
    term.grade(term.zip({"wangwei_1_1_x.ipynb": term.work(ONE, 1)}))
    term.grade(term.folder({"Wei Wang/x.ipynb": term.work(ONE, 2)}))
    term.grade(term.zip({"wangwei_2_2_x.ipynb": term.work(ONE, 4)}))
    late = term.folder({"Wei Wang/x.ipynb": term.work()})
    assert "Wei Wang=wangwei_2" in options(term.grade(late))
    assert term.scores() == {"wangwei_1": 2, "wangwei_2": 4}
    term.grade(late, who=["Wei Wang=wangwei_2"])
    assert term.scores() == {"wangwei_1": 1, "wangwei_2": 7}


@pytest.mark.parametrize("names", [("Jose Paz", "José Paz"), ("Li Wei", "Wei Li"), ("ann", "Ann")])
def test_similar_names_are_asked_about_and_not_merged(names, term):
    said = [term.grade(term.folder({f"{name}/x.ipynb": term.work()})) for name in names]
    assert set(term.scores()) == set(names) and options(said[1]) == [f"{names[1]}={names[0]}", f"{names[1]}=new"]
    assert len({row["nbgrader_id"].casefold() for row in term.rows().values()}) == 2


def test_a_canvas_student_who_changes_name_stays_one(term):
    term.grade(term.zip({"evanseve_1005_1_x.ipynb": term.work()}))
    term.grade(term.zip({"royeve_1005_2_x.ipynb": term.work(TWO)}))
    assert term.scores(TWO) == {"evanseve_1005": 3}


@pytest.mark.slow
def test_canvas_anonymous_names_keep_late_and_are_joined_once_revealed(term):
    term.grade(term.zip({"evanseve_1005_1_x.ipynb": term.work()}))
    second = term.work(TWO)
    term.grade(term.zip({"anon_Ab3dE_50_x.ipynb": term.work(TWO, 1), "anon_12345_51_91_second.ipynb": term.work(TWO)}))
    term.grade(term.zip({"LATE_anon_Ab3dE_60_x.ipynb": second}))
    assert term.scores(TWO) == {"anon_12345": 3, "anon_Ab3dE": 3, "evanseve_1005": 0}
    assert term.rows(TWO)["anon_Ab3dE"]["late"] == "yes"
    term.grade(term.zip({"evanseve_LATE_1005_60_x.ipynb": second}))
    assert term.scores(TWO) == {"anon_12345": 3, "evanseve_1005": 3}


@pytest.mark.slow
@pytest.mark.parametrize("word", ["Participant", "Teilnehmer_in"])
def test_blind_moodle_uploads_are_never_one_student(word, term):
    term.grade(term.zip({moodle(word, 77): term.work()}))
    term.grade(term.zip({moodle(word, 78): term.work(ONE, 1)}))
    term.grade(term.zip({moodle(word, 301): term.work(TWO)}))
    assert term.scores() == {f"{word}_77": 7, f"{word}_78": 1, f"{word}_301": 0}
    term.grade(term.zip({moodle("Ann Ash", 77): term.work(ONE, 6)}))
    assert term.scores() == {"Ann Ash": 6, f"{word}_78": 1, f"{word}_301": 0}


def test_blackboard_students_get_a_row_each(term):
    def attempt(user, day):
        return f"Lab_1_{user}_attempt_2020-01-{day}-20-30-10"

    users = {"50010001": 1, "jane_doe": 2, "john_doe": 4}
    files = {f"{attempt(user, 10)}_{ONE}.ipynb": term.work(ONE, points) for user, points in users.items()}
    term.grade(term.zip(files), due="2020-01-11")
    receipt = b"Name: Jane Doe (jane_doe)\r\nAssignment: Lab_1\r\n"
    term.grade(term.zip({f"{attempt('jane_doe', 15)}_x.ipynb": term.work(), f"{attempt('jane_doe', 15)}.txt": receipt}))
    assert term.scores() == users | {"jane_doe": 7}
    assert [row["late"] for row in term.rows().values()] == ["no", "yes", "no"]


def test_a_download_inside_a_folder_is_not_taken_for_one_student(term):
    with pytest.raises(UsageError, match="pass that folder"):
        term.grade(term.folder({f"week/{name}_1_x.ipynb": term.work() for name in ("ann_1", "bob_2")}))


def test_canvas_export_names_everyone_and_the_missing_can_be_marked_by_hand(term):
    week = term.zip({"evanseve_1005_1_x.pdf": b"%PDF"})
    term.grade(week, roster=term.table(CANVAS), wanted=[ONE])
    assert {name: row["status"] for name, row in term.rows().items()} == {
        "evanseve_1005": "unreadable",
        "Roy, Bob": "missing",
    }
    with term.gradebook() as book:
        assert {(one.first_name, one.last_name) for one in book.students} == {("Eve", "Evans"), ("Bob", "Roy")}
    assert len(list(term.out.glob(f"autograded/*/{ONE}/{ONE}.ipynb"))) == 2, "Formgrader needs a notebook to show"
    assert "Evans, Eve" in (term.out / "report.html").read_text()
    term.mark_by_hand("Roy, Bob", "total", 2)
    term.mark_by_hand("evanseve_1005", "largest", 3)
    term.grade(term.zip({"roybob_1006_2_x.ipynb": term.work(THREE)}))
    assert term.scores() == {"evanseve_1005": 3, "roybob_1006": 2} and term.scores(THREE)["roybob_1006"] == 1


def test_a_student_who_leaves_the_roster_goes_unless_they_have_a_mark(term):
    week = term.folder({"Ann Ash/x.ipynb": term.work()})
    term.grade(week, roster=term.table("Name\nAnn Ash\nBob Roy\nCat Poe\n"))
    term.mark_by_hand("Cat Poe", "total", 2)
    term.grade(week, roster=term.table("Name\nDan Fox\n"))
    assert term.scores() == {"Ann Ash": 7, "Cat Poe": 2, "Dan Fox": 0}


def test_a_namesake_does_not_inherit_the_place_of_one_who_left(term):
    term.grade(term.zip({moodle("Wei Wang", 77): term.work()}), roster=term.table(WEIS.replace("Wei Wang,wei2", "X,x")))
    term.grade(
        term.zip({moodle("Wei Wang", 301): term.work(TWO)}), roster=term.table(WEIS.replace("Wei Wang,wei1", "X,x"))
    )
    assert term.scores(TWO)["Wei Wang"] == 0 and "not on the roster" in term.rows()["Wei Wang"]["status"]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ("nobody=new", "names no upload"),
        ("ann", "names no upload"),
        ("ann=Zed", "is no student"),
        ("ann=Wei Wang", "2 people"),
    ],
)
def test_an_answer_that_cannot_be_followed_changes_nothing(answer, words, term):
    week = term.folder({"ann/x.ipynb": term.work()})
    term.grade(week, roster=term.table(WEIS))
    before = (term.out / "records/class.json").read_bytes()
    with pytest.raises(UsageError, match=words):
        term.grade(week, who=[answer])
    assert (term.out / "records/class.json").read_bytes() == before
