"""Reading a learner's file and rebuilding it, without running anything."""

import json

import pytest

from helpers.course.grading import accidents
from helpers.course.grading.lesson import Lesson, grade_id
from helpers.course.grading.reading import MAX_NOTEBOOK_BYTES, read_cells, recognise
from helpers.course.grading.rebuilding import ADDED, rebuild
from helpers.course.lessons import CHECKOUT, lesson_names
from helpers.errors import UsageError
from tests.grading.submissions import Work

LESSONS = [Lesson.read(name) for name in lesson_names()]
FIRST, NAME = LESSONS[0], "keep_top_k"


def rebuilt(work, lesson=FIRST):
    notebook, repairs = rebuild(lesson, read_cells(bytes(work)))
    added = [cell.source for cell in notebook.cells if cell.id.startswith(ADDED)]
    return {grade_id(cell): cell.source for cell in notebook.cells if grade_id(cell)}, added, repairs


def remarks_on(work, lesson=FIRST):
    cells = read_cells(bytes(work))
    return accidents.remarks(lesson, cells, rebuild(lesson, cells)[0])


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_a_lesson_is_recognised_and_rebuilt_from_its_functions_alone(lesson):
    graded, added, repairs = rebuilt(Work(lesson.name, CHECKOUT), lesson)
    assert (added, repairs) == ([], [])
    assert remarks_on(Work(lesson.name, CHECKOUT), lesson) == {}
    stripped = Work(lesson.name, CHECKOUT).strip(ids=True)
    assert recognise(read_cells(bytes(stripped)), f"{FIRST.name}.ipynb", LESSONS) is lesson
    assert rebuilt(stripped, lesson) == (graded, [], ["answer found by its function's name"])
    assert remarks_on(stripped, lesson) == {}


@pytest.mark.parametrize("blank_first", [True, False])
def test_of_a_duplicated_answer_the_written_copy_counts(blank_first):
    work = Work(FIRST.name, CHECKOUT)
    answer = work.source(NAME)
    work.duplicate(NAME)
    work.cells[work.cells.index(work.cell(NAME)) + (not blank_first)]["source"] = work.blank[NAME]
    graded, added, repairs = rebuilt(work)
    assert (graded[NAME], added, repairs) == (answer, [], ["duplicated cell merged"])


ANSWER = f"def {NAME}(logits, k):\n    best = logits.topk(k)\n    return best"


def two_cells(work, upper, lower):
    """As JupyterLab's Duplicate, paste and split leave them: both have nbgrader's metadata."""
    work.write(NAME, upper).duplicate(NAME)
    work.cells[work.cells.index(work.cell(NAME)) + 1]["source"] = lower
    return work


def moved(work, before):
    cell = work.cell(NAME) | {"id": "pasted"}
    work.delete(NAME).cells.insert(work.cells.index(work.cell(before)), cell)


def merged_into(work, other):
    work.write(other, f"{ANSWER}\n\n{work.source(other)}").delete(NAME)


@pytest.mark.parametrize(
    ("accident", "is_graded", "remark"),
    [
        (lambda w: two_cells(w, ANSWER, f"def {NAME}(logits, k): return 0"), False, "The lowest one counts"),
        (lambda w: two_cells(w, ANSWER, ANSWER), True, ""),
        (lambda w: two_cells(w, w.blank[NAME], ANSWER), True, ""),
        (lambda w: two_cells(w, ANSWER, w.blank[NAME]), True, "still holds the blank"),
        (lambda w: w.add(ANSWER, before=NAME).unsolve(NAME), True, "still holds the blank"),
        (lambda w: two_cells(w, *ANSWER.rsplit("\n", 1)), False, "Shift+M"),
        (lambda w: two_cells(w, "import heapq", ANSWER), True, ""),
        (lambda w: w.append(NAME, f"check({NAME})").delete(f"{NAME}-check"), True, ""),
        (lambda w: merged_into(w, f"{NAME}-check"), True, ""),
        (lambda w: merged_into(w, "salad"), True, ""),
        (lambda w: moved(w, "next_token_logits"), True, ""),
        (lambda w: moved(w, "safe_to_show"), True, "below its check cell"),
        (lambda w: w.cell(NAME).update(cell_type="markdown"), True, "Esc and then Y"),
        (lambda w: w.cell(NAME).update(cell_type="raw"), True, "Esc and then Y"),
        (lambda w: w.delete(NAME), False, f"check cell:\n    def {NAME}("),
        (lambda w: w.write(NAME, ""), False, f"check cell:\n    def {NAME}("),
        (lambda w: w.write(NAME, ANSWER.replace(NAME, "mine")), False, "No cell of the saved notebook defines"),
    ],
)
def test_after_an_accident_to_its_cell_an_answer_is_graded_or_a_remark_says_why_not(accident, is_graded, remark):
    work = Work(FIRST.name, CHECKOUT).write(NAME, ANSWER)
    accident(work)
    remarks = remarks_on(work)
    assert (ANSWER in rebuilt(work)[0][NAME]) == is_graded
    assert list(remarks) == [NAME] * bool(remark) and remark in remarks.get(NAME, "")


def test_a_cell_above_the_set_up_runs_after_it():
    work = Work(FIRST.name, CHECKOUT).add("ONE = torch.ones(1)", before="setup")
    ids = [cell.id for cell in rebuild(FIRST, read_cells(bytes(work)))[0].cells]
    assert ids[ids.index("01-setup") + 1].startswith(ADDED)


def test_tests_and_points_come_from_the_release():
    work = Work(FIRST.name, CHECKOUT).write(f"{NAME}-check", "pass")
    work.cell(f"{NAME}-check")["metadata"]["nbgrader"]["points"] = 100
    notebook, _ = rebuild(FIRST, read_cells(bytes(work)))
    test = next(cell for cell in notebook.cells if grade_id(cell) == f"{NAME}-check")
    assert test.source == f"check({NAME})\ncheck({NAME}, hidden=True)"
    assert test.metadata.nbgrader.points == FIRST.points[NAME]


@pytest.mark.parametrize(
    ("typed", "order"),
    [
        ("import heapq\n{}  # Go.\nprint(1)", ["import heapq", "TEST", "print(1)"]),
        ("if True:\n    {}", [f"if True:\n    check({NAME})", "TEST"]),
        ("# It passes.\n{}", ["TEST"]),
    ],
)
def test_code_typed_into_a_test_cell_is_kept_on_its_side_of_the_test(typed, order):
    work = Work(FIRST.name, CHECKOUT).write(f"{NAME}-check", typed.format(f"check({NAME})"))
    notebook, repairs = rebuild(FIRST, read_cells(bytes(work)))
    kept = [cell for cell in notebook.cells if cell.id.startswith(ADDED) or grade_id(cell) == f"{NAME}-check"]
    assert ["TEST" if grade_id(cell) else cell.source for cell in kept] == order
    assert repairs == ["code added to a test cell kept"] * (len(order) > 1)


def test_only_new_imports_and_definitions_are_kept_from_a_demo():
    work = Work(FIRST.name, CHECKOUT).append("salad", "%time model(1)\nimport heapq\nx = 1\ndef one(): return 1")
    assert rebuilt(work)[1:] == (
        ["import heapq\ndef one():\n    return 1"],
        ["import or definition in a demo cell kept"],
    )


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_trying_something_in_every_demo_needs_no_repair(lesson):
    work = Work(lesson.name, CHECKOUT)
    for cell in work.cells:
        if cell["metadata"].get("tags") == ["skip-execution"]:
            cell["source"] = [*cell["source"], "\nprint(1)"]
    assert rebuilt(work, lesson)[1:] == ([], [])


def test_a_copy_of_a_demo_is_not_run_and_markdown_cannot_leave_its_fence():
    work = Work(FIRST.name, CHECKOUT).add("```\n<script>", kind="markdown").add("load_a_model()")
    work.cells[-1]["metadata"]["tags"] = ["skip-execution"]
    assert rebuilt(work)[1] == ["````text\n```\n<script>\n````", "```text\nload_a_model()\n```"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_saved_by_a_windows_editor_reads_the_same(encoding):
    work = Work(FIRST.name, CHECKOUT)
    saved = json.dumps(work.notebook, ensure_ascii=False).replace('\\n"', '\\r\\n"').encode(encoding)
    assert [cell.source for cell in read_cells(saved)] == [cell.source for cell in read_cells(bytes(work))]


@pytest.mark.parametrize("data", [b"[]", b'{"cells": 3}', b'{"cells": [1]}', b"\xff\x00\xfe", b"[" * 10**5], ids=len)
def test_what_is_no_notebook_is_refused(data):
    with pytest.raises(UsageError, match="The file is"):
        read_cells(data)


def test_a_huge_file_and_a_scratch_notebook_are_refused():
    with pytest.raises(UsageError, match="over 32 MB"):
        read_cells(bytes(MAX_NOTEBOOK_BYTES + 1))
    scratch = json.dumps({"cells": [{"cell_type": "code", "source": f"def {NAME}(): pass"}]})
    with pytest.raises(UsageError, match="none of this course's lessons"):
        recognise(read_cells(scratch.encode()), "Untitled.ipynb", LESSONS)
