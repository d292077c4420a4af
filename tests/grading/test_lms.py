"""upload.csv and feedback.zip, for Canvas and Moodle."""

import zipfile

import pytest

from helpers.errors import UsageError
from tests.grading.term import ONE, TWO, moodle

pytestmark = pytest.mark.slow

CANVAS = """\
Student,ID,SIS User ID,SIS Login ID,Section,Quiz (9),Lab: The toy lesson (11),91 second (12),Current Score
,,,,,,Manual Posting,,
    Points Possible,,,,,10.00,7.00,3.00,(read only)
"Núñez, Zoë",1001,0012,zoe,"A, B",8.50,{zoe},,85.00
"Roy, Bob",1002,0013,bob,A,EX,{bob},{second},
"Poe, Cat",1003,0014,cat,A,,4.00,,40.00
"Student, Test",1999,,0123456789abcdef0123456789abcdef01234567,A,,,,
"""
MOODLE = """\
"First name","Last name","ID number","Email address","Assignment: 90_toy (Real)","Assignment: 90_toy (Feedback)"
Ann,Ash,,ann@example.org,{ann},"Two
lines"
Bob,Roy,,bob@example.org,-,
"""
WORKSHEET = """\
Identifier,"Full name","Email address",Status,Grade,"Maximum grade","Grade can be changed","Last modified (grade)"
"Participant {0}","Wei Wang",wei1@example.org,Submitted,,{2}.00,Yes,-
"Participant {1}","Wei Wang",wei2@example.org,Submitted,,{2}.00,Yes,-
"""


def canvas(zoe="", bob="", second=""):
    return CANVAS.format(zoe=zoe, bob=bob, second=second)


def week_1(term):
    return term.zip({"núñezzoë_1001_71_x.ipynb": term.work(), "roybob_LATE_1002_72_x.ipynb": term.work(ONE, 3)})


SAVED_AGAIN = {
    "as exported": lambda text: text.encode(),
    "Excel's UTF-8": lambda text: text.replace("\n", "\r\n").replace(".00", "").encode("utf-8-sig"),
    "Excel's ANSI": lambda text: text.replace("    Points", "Points").replace(",00", ",").encode("cp1252"),
    "German Excel": lambda text: text.replace(",", ";").replace("; ", ", ").replace(".", ",").encode(),
    "Unicode text": lambda text: text.replace(",", "\t").replace("\t ", ", ").encode("utf-16"),
    "with a title": lambda text: f"Spring class,,\n\n{text}\n,,,\n".encode(),
    "with a total": lambda text: f"{text}Total,,,,,,11.00\n".encode(),
    "no last line end": lambda text: text.rstrip().replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_canvas_gets_its_own_file_back_with_only_our_marks_changed(form, term):
    save = SAVED_AGAIN[form]
    said = term.grade(week_1(term), gradebook=term.table(save(canvas())))
    assert (term.out / "upload.csv").read_bytes() == save(canvas(zoe=7, bob=3))
    assert list(term.rows()) == ["núñezzoë_1001", "Poe, Cat", "roybob_1002"]
    assert ("save it as CSV UTF-8" in said) == (form in ("Excel's ANSI", "Unicode text"))


def test_a_fraction_is_written_as_the_file_writes_numbers(term):
    week = week_1(term)
    term.grade(week)
    term.mark_by_hand("roybob_1002", "largest", 0.5)
    save = SAVED_AGAIN["German Excel"]
    term.grade(week, gradebook=term.table(save(canvas())))
    assert (term.out / "upload.csv").read_bytes() == save(canvas(zoe=7, bob=3.5))


@pytest.mark.slow
def test_marks_set_on_the_platform_are_not_overwritten_unseen(term):
    first = week_1(term)
    said = term.grade(first, gradebook=term.table(canvas(zoe="EX", bob="0.00")))
    assert "has EX" in said and "replaces that with 3" in said
    assert (term.out / "upload.csv").read_text() == canvas(zoe="EX", bob=3)

    second = term.zip({"roybob_1002_80_x.ipynb": term.work(TWO)})
    for _ in range(2):
        assert "changed on the platform" in term.grade(second, gradebook=term.table(canvas(zoe="7.00", bob="2.50")))
        assert (term.out / "upload.csv").read_text() == canvas(zoe="7.00", bob="2.50", second=3)
    assert "is out of date" in term.grade(term.folder({"Bob Roy/x.ipynb": term.work()}))
    term.grade(first, gradebook=term.table(canvas(bob="2.50")))
    assert (term.out / "upload.csv").read_text() == canvas(zoe=7, bob=7, second=3)


@pytest.mark.parametrize("heading", ["Homework 1 (11)", "Quiz on the toy lesson (11)", "90 (11)"])
def test_a_column_is_never_guessed_and_the_answer_is_remembered(heading, term):
    week, export = week_1(term), term.table(canvas().replace("Lab: The toy lesson (11)", heading))
    with pytest.raises(UsageError, match=f"--lms-column {ONE}=HEADING") as refusal:
        term.grade(week, gradebook=export)
    assert heading in str(refusal.value) and not (term.out / "upload.csv").exists()
    with pytest.raises(UsageError, match="No column is headed"):
        term.grade(week, gradebook=export, columns=["90=Homework"])
    for columns in ([f"90={heading[:-5]}"], []):
        term.grade(week, gradebook=export, columns=columns)
        assert [row[6] for row in term.uploaded()[3:]] == ["7", "3", "4.00", ""]


def test_two_columns_that_fit_are_asked_about(term):
    with pytest.raises(UsageError, match="2 columns"):
        term.grade(week_1(term), gradebook=term.table(canvas().replace("Quiz (9)", "Lesson 90 (9)")))


def test_a_column_out_of_other_points_is_scaled_only_when_asked(term):
    week, export = week_1(term), term.table(canvas().replace("7.00", "100.00"))
    with pytest.raises(UsageError, match=r"out of 100.*--lms-scale"):
        term.grade(week, gradebook=export)
    for scale in (True, None):
        term.grade(week, gradebook=export, scale=scale)
        assert [row[6] for row in term.uploaded()[3:5]] == ["100", "42.86"]


def test_lessons_that_share_a_column_are_added_up(term):
    week = term.zip({"roybob_1002_1_a.ipynb": term.work(ONE, 5), "roybob_1002_2_b.ipynb": term.work(TWO)})
    term.grade(week, gradebook=term.table(canvas()), columns=["90,91=Quiz (9)"])
    assert "leaves that as it is. Our mark is 8" in term.grade(week, gradebook=term.table(canvas()))


def test_canvas_namesakes_go_by_their_ids_and_a_stranger_is_reported(term):
    week = term.zip({f"roybob_{n}_{n}_x.ipynb": term.work(ONE, points) for n, points in [(1002, 1), (1003, 2), (7, 4)]})
    said = term.grade(week, gradebook=term.table(canvas().replace("Poe, Cat", "Roy, Bob")))
    assert [row[6] for row in term.uploaded()[3:]] == ["", "1", "2", ""]
    assert "known to be theirs: roybob_7." in said


@pytest.mark.parametrize("german", [False, True])
def test_moodles_gradebook(german, term):
    text, columns = MOODLE, []
    if german:
        headings = 'Vorname,Nachname,ID-Nummer,E-Mail-Adresse,"Aufgabe: Blatt 1 (Punkte)",Feedback'
        text, columns = "\n".join([headings, *MOODLE.split("\n")[1:]]), ["90=Aufgabe: Blatt 1 (Punkte)"]
    week = term.zip({moodle("Ann Ash", 77): term.work()})
    term.grade(week, gradebook=term.table(text.format(ann="-")), columns=columns)
    assert (term.out / "upload.csv").read_text() == text.format(ann=7)
    assert term.scores() == {"Ann Ash": 7, "Bob Roy": 0}


def test_moodles_gradebook_leaves_namesakes_empty_until_they_are_told_apart(term):
    week = term.zip({moodle("Ann Ash", 77): term.work()})
    export = term.table(MOODLE.format(ann="-").replace("Bob,Roy", "Ann,Ash"))
    term.grade(week, gradebook=export)
    assert (term.out / "upload.csv").read_bytes() == export.read_bytes()
    term.grade(week, gradebook=export, who=["Ann Ash_77=bob@example.org"])
    assert [row[4] for row in term.uploaded()[1:]] == ["-", "7"]


def test_moodles_worksheets_tell_namesakes_apart_from_week_to_week(term):
    first = term.zip({moodle("Wei Wang", 78): term.work(), moodle("Wei Wang", 77): term.work(ONE, 1)})
    term.grade(first, gradebook=term.table(WORKSHEET.format(77, 78, 7)))
    assert [row[4] for row in term.uploaded()[1:]] == ["1", "7"]
    second = term.zip({moodle("Wei Wang", 301): term.work(TWO)})
    with pytest.raises(UsageError, match="worksheet of that assignment"):
        term.grade(second, gradebook=term.table(WORKSHEET.format(77, 78, 3)))
    assert "--who" not in term.grade(second, gradebook=term.table(WORKSHEET.format(302, 301, 3)))
    assert [row[4] for row in term.uploaded()[1:]] == ["", "3"]
    assert term.scores(TWO) == {"Wei Wang_77": 0, "Wei Wang_78": 3}


def test_a_worksheet_with_its_columns_moved_and_a_total_added(term):
    text = (
        "Maximum grade,Full name,Identifier,Grade\n7,Ann Ash,Participant 77,{}\n7,Bob Roy,Participant 78,\n14,Total,,\n"
    )
    term.grade(term.zip({moodle("Ann Ash", 77): term.work()}), gradebook=term.table(text.format("")))
    assert (term.out / "upload.csv").read_text() == text.format(7) and len(term.rows()) == 2


@pytest.mark.parametrize(("old", "new", "words"), [("7.00", "#REF!", "give it points"), ("1001", "1.2E+13", "rounded")])
def test_an_export_that_a_spreadsheet_has_damaged_is_refused(old, new, words, term):
    with pytest.raises(UsageError, match=words):
        term.grade(week_1(term), gradebook=term.table(canvas().replace(old, new)))


def test_a_blind_translated_worksheet(term):
    text = 'ID;Status;Bewertung;Bestwertung\nTeilnehmer/in77;Abgegeben;{};7,00\nTeilnehmer/in78;"Keine Abgabe";;7,00\n'
    week = term.zip({moodle("Teilnehmerin", 77): term.work()})
    with pytest.raises(UsageError, match="'Bewertung'"):
        term.grade(week, gradebook=term.table(text.format("")))
    term.grade(week, gradebook=term.table(text.format("")), columns=["90=Bewertung"])
    assert (term.out / "upload.csv").read_text() == text.format(7) and term.scores() == {"Teilnehmerin_77": 7}


def pages(term):
    with zipfile.ZipFile(term.out / "feedback.zip") as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


@pytest.mark.slow
def test_canvas_feedback_carries_the_user_and_the_latest_attachment(term):
    term.grade(week_1(term))
    files = {"roybob_1002_80_x.ipynb": term.work(TWO, 1), "anon_Ab3dE_81_x.ipynb": term.work(TWO, 2)}
    term.grade(term.zip(files | {"núñezzoë_1001_82_x.ipynb": term.work(ONE, 0)}))
    term.grade(term.zip({"roybob_LATE_1002_90_x.pdf": b"%PDF"}), wanted=[TWO])
    said = term.grade(term.folder({"Bob Roy/x.ipynb": term.work(TWO), "Cat Poe/x.ipynb": term.work(TWO)}))
    found = pages(term)
    assert "3 of 3 points" in found.pop(f"roybob_LATE_1002_90_{TWO}_feedback.html")
    assert "2 of 3 points" in found.pop(f"anon_Ab3dE_81_{TWO}_feedback.html")
    assert "hand in the notebook of lesson 91" in found.pop(f"núñezzoë_1001_82_{TWO}_feedback.html")
    assert list(found) == [f"Cat Poe/{TWO}_feedback.html"] and "from feedback/: Cat Poe." in said


@pytest.mark.parametrize("prefix", ["_file/", "_file_/", "_file_"], ids=["since 4.1", "before 4.1", "no folders"])
def test_moodle_feedback_is_named_as_the_download_was(prefix, term):
    term.grade(term.zip({f"Ann Ash_77_assignsubmission{prefix}x.ipynb": term.work()}))
    ((name, page),) = pages(term).items()
    assert name == f"Ann Ash_77_assignsubmission{prefix}{ONE}_feedback.html" and "Ann Ash: " in page


@pytest.mark.parametrize("data", [b"", b"a,b\n1,2\n", b"PK\x03\x04"])
def test_a_file_that_is_no_gradebook_is_refused_before_anything_is_written(data, term):
    with pytest.raises(UsageError, match="The gradebook"):
        term.grade(week_1(term), gradebook=term.table(data))
    assert not term.out.exists()
