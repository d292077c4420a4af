"""What every lesson gives a newcomer: figures, predictions, hints that ask, folded answers and defined terms."""

import inspect
import io
import re
from importlib import import_module

import nbformat
import pytest
from bs4 import BeautifulSoup
from PIL import Image

from helpers.course import figures
from helpers.course.figures.canvas import SHARPNESS, STYLES, WIDTH, Canvas
from helpers.course.glossary import entries
from helpers.course.grading.lesson import is_demo
from helpers.course.lessons import lesson_names, notebook_path, solutions_folder
from helpers.course.publishing import README_FIGURES

LARGEST_FIGURE = 45_000  # Bytes.
LONGEST_OPEN_DEMO = 25  # Lines.
ANSWER = "<details><summary>Answer"


@pytest.fixture(scope="module", params=lesson_names(solutions_folder()))
def lesson(request):
    return request.param


@pytest.fixture(scope="module")
def notebook(lesson):
    return nbformat.read(notebook_path(lesson, solutions_folder()), as_version=4)


@pytest.fixture(scope="module")
def prose(notebook):
    return "\n\n".join(c.source for c in notebook.cells if c.cell_type == "markdown" and figures.IN_ID not in c.id)


def test_each_figure_is_in_its_cell_with_alt_text_and_is_small(lesson, notebook):
    drawings = figures.drawings_in(notebook, lesson)
    assert len(drawings) >= 3
    for cell, _ in drawings:
        image = BeautifulSoup(cell.source, "html.parser").img
        png = figures.png_in(cell)
        picture = Image.open(io.BytesIO(png))
        assert len(image["alt"].split()) >= 10, cell.id
        assert len(png) <= LARGEST_FIGURE and picture.width == WIDTH * SHARPNESS, cell.id
        assert not picture.has_transparency_data, "dark text would vanish on a dark page"
        assert cell.id not in README_FIGURES or README_FIGURES[cell.id].read_bytes() == png


def test_no_figure_is_stale_or_unused(lesson, notebook):
    assert not figures.redraw(nbformat.from_dict(notebook), lesson), "run `python -m helpers.course.publishing`"
    shown = {draw for _, draw in figures.drawings_in(notebook, lesson)}
    module = import_module(next(iter(shown)).__module__)
    public = {draw for name, draw in inspect.getmembers(module, inspect.isfunction) if not name.startswith("_")}
    assert {draw for draw in public if draw.__module__ == module.__name__} == shown


@pytest.mark.slow
def test_no_text_of_a_figure_is_cut_off_or_covered(lesson, notebook):
    faults = {cell.id: draw().faults() for cell, draw in figures.drawings_in(notebook, lesson)}
    assert {name: found for name, found in faults.items() if found} == {}


def test_faults_in_a_figure_are_found():
    canvas = Canvas("", 100)
    canvas.text(WIDTH, 20, "edge")
    canvas.text(50, 20, "tiny", size=8)
    canvas.box(90, 40, 20, 20, "too wide")
    canvas.text(200, 60, "upper")
    canvas.text(205, 63, "lower")
    assert canvas.faults() == [
        "'tiny' is too small",
        "'edge' leaves the card",
        "'too wide' leaves its box",
        "'upper' lies on 'lower'",
    ]


def test_the_png_keeps_each_styles_colour():
    canvas = Canvas("", 60)
    boxes = [canvas.box(10 + 70 * index, 10, 60, 40, "text", style) for index, style in enumerate(STYLES)]
    picture = Image.open(io.BytesIO(canvas.png())).convert("RGB")
    fills = [picture.getpixel((SHARPNESS * (box.x + 6), SHARPNESS * (box.y + 6))) for box in boxes]
    assert ["#" + bytes(fill).hex() for fill in fills] == [style.fill for style in STYLES.values()]


def test_each_prediction_has_its_answer_folded_under_it(notebook):
    predictions = [after for cell in notebook.cells for after in cell.source.split("**Predict.**")[1:]]
    assert len(predictions) >= 2
    assert [text for text in predictions if ANSWER not in text] == []


def test_each_exercises_first_hint_is_a_question(notebook):
    for task, answer in zip(notebook.cells, notebook.cells[1:], strict=False):
        if answer.metadata.get("nbgrader", {}).get("solution"):
            hints = re.findall(r"<summary>Hint \d</summary>(.*?)</details>", task.source, re.DOTALL)
            assert len(hints) >= 2 and hints[0].strip().endswith("?"), answer.id


def test_a_lesson_closes_with_three_things_to_remember_and_two_questions(prose):
    closing = re.search(r"## Three things to remember(.*)## Check your understanding(.*)## Beyond", prose, re.DOTALL)
    assert re.findall(r"^(\d)\. ", closing[1], re.MULTILINE) == ["1", "2", "3"]
    assert closing[2].count(ANSWER) == 2


def test_a_long_demo_is_folded_for_jupyterlab_and_colab_and_says_what_it_does(notebook):
    for cell in notebook.cells:
        if cell.metadata.get("jupyter", {}).get("source_hidden"):
            assert is_demo(cell) and cell.metadata.cellView == "form" and cell.source.startswith("# @title "), cell.id
        elif is_demo(cell) and "nbgrader" not in cell.metadata:
            assert len(cell.source.splitlines()) <= LONGEST_OPEN_DEMO, cell.id


def test_each_link_to_the_glossary_leads_to_a_term(prose):
    terms = entries()
    assert "(../../helpers/course/glossary.md)" in prose
    linked = set(re.findall(r"glossary\.md#([^)]+)\)", prose))
    assert linked - {term.replace(" ", "-") for term in terms} == set()
