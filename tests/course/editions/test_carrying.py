"""What an updated notebook holds, and how a notebook of an earlier edition is graded."""

import json
import random
import re
from types import SimpleNamespace

import nbformat
import pytest
from nbgrader.utils import compute_checksum, is_solution

from helpers.course import install_cell
from helpers.course.editions.carrying import COPIED, EDITED_DEMO, NOTES, OWN_CODE
from helpers.course.editions.history import digests
from helpers.course.editions.saving import updated
from helpers.course.grading import accidents, copying
from helpers.course.grading.course_folder import CourseFolder
from helpers.course.grading.lesson import Lesson, grade_id, is_demo
from helpers.course.grading.reading import read_cells
from helpers.course.grading.rebuilding import ADDED, rebuild
from helpers.course.grading.sorting import sort_upload
from helpers.course.lessons import CHECKOUT, lesson_names
from helpers.course.repairs import is_repair
from helpers.course.updating import has_update, is_untouched
from tests.course.editions.earlier import HANDOUT_ADDRESS, KV_CACHE, LESSONS, OldWork, added, as_copy, installed, valid
from tests.grading.submissions import Work

PRINTED = {"output_type": "stream", "name": "stdout", "text": "mine\n"}
PICTURE = {"a.png": {"image/png": "AAAA"}}
REPAIRS = [
    (lesson, grade_id(cell))
    for lesson in lesson_names()
    for cell in installed(lesson).notebook.cells
    if is_solution(cell) and is_repair(cell.source)
]


def sources(cells):
    return [cell.source for cell in cells]


def changed(work, kind):
    """The name of a cell that the installed edition has changed or removed."""
    lesson = installed(work.lesson)
    for cell in work.cells[1:]:
        versions, current = lesson.history.by_id[cell["id"]], lesson.versions.get(cell["id"])
        if versions[0].kind == kind and (current is None or current.lines != digests("".join(cell["source"]))):
            return cell["id"].partition("-")[2]
    raise LookupError(kind)


def with_cell(lesson, cell_id, change):
    """A later edition of a lesson."""
    notebook = nbformat.reads(installed(lesson).text, as_version=4)
    cell = next(cell for cell in notebook.cells if cell.id == cell_id)
    cell.source = change(cell.source)
    return Lesson(lesson, nbformat.writes(notebook))


@pytest.mark.slow
@pytest.mark.parametrize("lesson", LESSONS)
def test_an_old_notebook_has_no_cell_of_the_learners_but_its_answers(lesson):
    blank, solved = OldWork(lesson), OldWork(lesson).solve()
    assert updated(installed(lesson), bytes(blank)).decode() == installed(lesson).text
    assert not as_copy(bytes(blank), lesson).is_worked and is_untouched(as_copy(bytes(blank), lesson))
    assert as_copy(bytes(solved), lesson).answers == len(solved.names)

    answers = {name: solved.source(name) for name in solved.names}
    for data in (bytes(solved), bytes(OldWork(lesson).solve().strip(ids=True))):
        cells = read_cells(data)
        rebuilt, repairs = rebuild(installed(lesson), cells)
        assert [cell.source for cell in rebuilt.cells if cell.id.startswith(ADDED)] == []
        assert set(repairs) <= {"answer found by its function's name"}
        assert accidents.remarks(installed(lesson), cells, rebuilt) == {}
        notebook = valid(updated(installed(lesson), data))
        assert [cell.id for cell in notebook.cells] == list(installed(lesson).versions)
        assert {grade_id(cell): cell.source for cell in notebook.cells if is_solution(cell)} == answers


def test_added_cells_keep_their_outputs_attachments_and_places():
    work = OldWork().solve().add("x = 1", before="attend").add("print('mine')", before="attend-check")
    work.add("![](attachment:a.png)", kind="markdown").add("raw", kind="raw")
    work.cells[-2]["attachments"] = PICTURE
    work.cells[work.cells.index(work.cell("attend-check")) - 1].update(outputs=[PRINTED], execution_count=3)
    work.cell("attend-check")["outputs"] = [PRINTED]
    notebook = work.updated()
    start = [cell.id for cell in notebook.cells].index("04-attend")
    above, _, below, test = notebook.cells[start - 1 : start + 3]
    assert (above.source, below.outputs, below.execution_count, test.outputs) == ("x = 1", [PRINTED], 3, [PRINTED])
    picture, raw = added(notebook)[2:]
    assert (picture.attachments, raw.cell_type, raw.source) == (PICTURE, "raw", "raw")


def test_notes_typed_into_prose_are_kept_without_the_prose():
    work = OldWork()
    first, rest = work.source("title").split("\n", 1)
    note = "Ask Ann:\n\n```python\nx = 1\n```\n![](attachment:a.png)"
    work.write("title", f"{first} (week 4)\n{rest}\n\n{note}").cell("title")["attachments"] = PICTURE
    (cell,) = added(work.updated())
    assert (cell.source, cell.attachments) == (f"{NOTES}(week 4)\n\n{note}", PICTURE)


@pytest.mark.slow
def test_a_note_at_the_end_of_every_paragraph_keeps_no_old_text():
    work = OldWork()
    prose = [cell for cell in work.cells if cell["cell_type"] == "markdown"]
    for cell in prose:
        cell["source"] = re.sub(r"(?m)^.{20,}$", r"\g<0> MINE", "".join(cell["source"]))
    notebook = work.updated()
    assert {word for cell in added(notebook) for word in cell.source.removeprefix(NOTES).split()} == {"MINE"}
    for cell in notebook.cells:
        if "MINE" in cell.source and cell.id in installed(KV_CACHE).versions:
            assert digests(cell.source.replace(" MINE", "")) == installed(KV_CACHE).versions[cell.id].lines


def test_our_prose_does_not_linger_after_a_split_a_merge_or_a_duplicate():
    work = OldWork()
    upper, lower = work.source("title").split("\n\n", 1)
    work.write("title", upper).cells.insert(1, {"cell_type": "markdown", "id": "half", "metadata": {}, "source": lower})
    last, other = [cell for cell in reversed(work.cells) if cell["cell_type"] == "markdown"][:2]
    other["source"] = "".join([*other["source"], "\n\n", *last["source"]])
    work.cells.remove(last)
    assert added(work.duplicate(changed(OldWork(), "text")).updated()) == []


def test_an_edited_demo_is_kept_as_a_demo_and_raises_no_remark():
    work = OldWork()
    name = changed(work, "demo")
    work.append(name, "print('mine')").cell(name)["outputs"] = [PRINTED]
    notebook = work.updated()
    (cell,) = added(notebook)
    assert (cell.source, cell.outputs, is_demo(cell)) == (EDITED_DEMO + work.source(name), [PRINTED], True)
    for data in (bytes(work), nbformat.writes(notebook).encode()):
        assert rebuild(installed(KV_CACHE), read_cells(data))[1] == []
    assert "import heapq" in as_copy(bytes(work.append(name, "import heapq"))).code


def test_the_learners_lines_in_a_changed_setup_cell_are_kept_on_their_side():
    lesson = with_cell(KV_CACHE, "04-setup", lambda source: f"{source}\nnew = 1")
    own = "%load_ext autoreload\n@cache\ndef one():\n\n    return 1"
    work = OldWork()
    work.write("setup", f"import os\n{work.source('setup')}\n{own}")
    cells = valid(updated(lesson, bytes(work))).cells
    start = [cell.id for cell in cells].index("04-setup")
    above, setup, below = sources(cells[start - 1 : start + 2])
    assert (above, below) == (f"{OWN_CODE}import os", OWN_CODE + own) and setup.endswith("new = 1")


def test_an_import_that_the_setup_has_lost_is_kept_only_if_the_learner_uses_it():
    lesson = with_cell(KV_CACHE, "04-setup", lambda source: source.replace("import math\n", ""))
    assert added(valid(updated(lesson, bytes(OldWork())))) == []
    work = OldWork().write("attend", "def attend(*arguments): return math.pi")
    assert sources(added(valid(updated(lesson, bytes(work))))) == [f"{OWN_CODE}import math"]


def test_an_answer_gets_the_helpers_that_reordering_has_put_below_it():
    work = OldWork().add("def half(x): return x / 2\nunused = 1", before="rotate").append("rotate", "ONE = half(2)")
    work.write("attend", "SCALE = ONE\ndef attend(*arguments): return SCALE")
    cells = work.updated().cells
    ids = [cell.id for cell in cells]
    assert ids.index("04-attend") < ids.index("04-rotate")
    assert cells[ids.index("04-attend") - 1].source == f"{COPIED}def half(x):\n    return x / 2\nONE = half(2)"


def test_a_deleted_cell_is_put_back_unless_the_answer_is_elsewhere():
    work = OldWork().solve("attend").delete("rotate").delete("cache_bytes-check")
    work.write("attend-check", f"{work.source('attend')}\ncheck(attend)").delete("attend")
    assert set(installed(KV_CACHE).versions) - {cell.id for cell in work.updated().cells} == {"04-attend"}
    assert "test cell restored" in rebuild(installed(KV_CACHE), read_cells(bytes(work)))[1]


@pytest.mark.parametrize("edition", ["handout", "0dd7883"])
def test_a_repositorys_address_is_kept_whether_it_was_handed_out_or_typed(edition):
    work = OldWork(edition=edition)
    work.write("install", work.source("install").replace('repository = ""', f'repository = "{HANDOUT_ADDRESS}"'))
    notebook = work.updated()
    assert added(notebook) == [] and HANDOUT_ADDRESS in notebook.cells[0].source
    assert install_cell.address_in(notebook.cells[1].source) == HANDOUT_ADDRESS


def test_a_newer_handouts_address_replaces_an_older_ones():
    notebook = nbformat.reads(installed(KV_CACHE).text, as_version=4)
    install_cell.set_address(notebook, "https://example.org/moved/course")
    data = updated(Lesson(KV_CACHE, nbformat.writes(notebook)), bytes(OldWork(edition="handout")))
    assert valid(data) == notebook


def as_colab_saves(work):
    for cell in work.cells:
        cell["metadata"]["id"] = cell.pop("id")
        for output in cell.get("outputs", []):
            output["metadata"] = {}
    work.notebook.update(nbformat_minor=0, metadata={"colab": {"provenance": []}})
    return bytes(work)


def with_other_ids(work):
    for number, cell in enumerate(work.cells):
        cell["id"] = f"x{number}"
    return bytes(work)


def as_windows_saves(work):
    for cell in work.cells:
        cell["source"] = "".join(cell["source"]).replace("\n", "\r\n")
    return bytes(work).decode().replace("\n", "\r\n").encode("utf-8-sig")


EDITORS = {
    "JupyterLab": bytes,
    "Colab": as_colab_saves,
    "other ids": with_other_ids,
    "Windows": as_windows_saves,
}


def test_fields_that_nbformat_refuses_cost_nothing_else():
    work = OldWork().add("one").add("two")
    work.cells[-2].update(id="not valid!", outputs=[PRINTED | {"metadata": {}}, 3], execution_count="x")
    work.cells[-1].update(id="04-title", metadata={"tags": ["a", "a"]}, outputs=[PRINTED | {"text": "\ud800"}])
    work.notebook["metadata"] = {"kernelspec": 3, "colab": {}}
    notebook = work.updated()
    assert [(cell.source, len(cell.outputs)) for cell in added(notebook)] == [("one", 1), ("two", 1)]
    assert notebook.metadata.colab == {}


def edit_at_random(work, rng):
    """Return the words that were typed."""
    words = [f"typed_{number}_" for number in range(rng.randint(1, 12))]
    given = [cell for cell in work.cells if cell["cell_type"] == "code" or rng.random() < 0.5]
    for name in rng.sample(work.names, rng.randint(0, len(work.names))):
        work.solve(name)
    for number, word in enumerate(words):
        cell, kind = rng.choice(given), rng.choice(["code", "markdown", "raw"])
        lines = "".join(cell["source"]).split("\n")
        match rng.choice(["add", "add", "above", "below", "inside", "duplicate"]):
            case "add":
                own = {"cell_type": kind, "id": f"own{number}", "metadata": {}, "source": f"{word} = 1"}
                own |= {"outputs": [dict(PRINTED)], "execution_count": 1} if kind == "code" else {}
                work.cells.insert(rng.randint(0, len(work.cells)), own)
            case "above":
                cell["source"] = "\n".join([f"{word} = 1", *lines])
            case "below":
                cell["source"] = "\n".join([*lines, f"import math as {word}"])
            case "inside":
                lines[rng.randrange(len(lines))] += f"  # {word}"
                cell["source"] = "\n".join(lines)
            case "duplicate":
                twin = json.loads(json.dumps(cell)) | {"id": f"twin{number}", "source": "\n".join([*lines, word])}
                work.cells.insert(work.cells.index(cell) + 1, twin)
    for cell in rng.sample(work.cells, 2):
        if "typed_" not in "".join(cell["source"]):
            work.cells.remove(cell)
    return words


def graded_code(data, lesson):
    """What decides the marks. Any edition's blank earns nothing."""
    copy = as_copy(data, lesson)
    code = []
    for source in copy.code:
        lines = source.split("\n")
        lines[copy.lesson.history.blank_in(source) or slice(0)] = []
        code.append("\n".join(lines).strip())
    return list(filter(None, code))


@pytest.mark.slow
@pytest.mark.parametrize("lesson", LESSONS)
def test_random_edits_survive_and_the_same_code_is_graded(lesson):
    for seed in range(4):
        rng, work = random.Random(f"{lesson}/{seed}"), OldWork(lesson)
        words = edit_at_random(work, rng)
        before = rng.choice(list(EDITORS.values()))(work)
        after = updated(installed(lesson), before)
        text = "\n".join(sources(valid(after).cells))
        assert [word for word in words if word not in text] == [], seed
        assert [cell.source for cell in added(valid(after), lesson) if "typed_" not in cell.source] == [], seed
        assert graded_code(after, lesson) == graded_code(before, lesson), seed
        assert has_update(as_copy(before, lesson)) and not has_update(as_copy(after, lesson)), seed


@pytest.mark.slow
@pytest.mark.parametrize(("lesson", "name"), REPAIRS)
def test_broken_code_and_the_old_blank_are_unanswered_and_a_repair_is_no_copy(lesson, name):
    work = Work(lesson, CHECKOUT)
    assert copying.copied(installed(lesson), [SimpleNamespace(exercise=name, answer=work.source(name))]) == []
    blanks = [bytes(work.unsolve(*work.names)), *([bytes(OldWork(lesson))] if lesson in LESSONS else [])]
    for data in blanks:
        cell = next(cell for cell in as_copy(data, lesson).rebuilt.cells if grade_id(cell) == name)
        assert cell.metadata.nbgrader.checksum == compute_checksum(cell), "nbgrader's sign of no response"
        assert sort_upload(SimpleNamespace(filename="a.ipynb", read=lambda data=data: data), [installed(lesson)]).blank


@pytest.mark.slow
def test_the_gradebook_knows_a_repair_by_its_broken_code(tmp_path):
    (lesson, name), course = REPAIRS[0], CourseFolder(tmp_path)
    course.assign(installed(lesson))
    released = next(cell for cell in installed(lesson).notebook.cells if grade_id(cell) == name)
    with course.gradebook() as book:
        saved = book.find_source_cell(name, lesson, lesson)
        assert (saved.source, saved.checksum) == (released.source, released.metadata.nbgrader.checksum)
