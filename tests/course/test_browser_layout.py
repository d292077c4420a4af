"""The lessons' pictures, explorers and messages in real JupyterLab, in a small window with the sidebar open."""

import inspect
import pkgutil
import re
from importlib import import_module

import nbformat
import pytest
from playwright.sync_api import expect

from helpers.course import widgets
from helpers.course.lessons import CHECKOUT, lesson_names, notebook_path
from tests.course.browser import NEEDS_BROWSER, browser_page, choose, jupyterlab, notebook, wait_for_kernel
from tests.course.gallery import HTML, SCENES
from tests.course.layout import faults

pytestmark = NEEDS_BROWSER

SCROLL_BAR = 15  # Pixels. Most desktops show one, and a browser under test doesn't.
NARROW, WIDE = 1024 - SCROLL_BAR, 1440 - SCROLL_BAR
SETUP = f"""\
import sys, time, pathlib, torch
sys.path.append({str(CHECKOUT)!r})
from tests.course import gallery
from helpers.course import checker"""
WRONG_ANSWERS = {
    "01_generation_loop": "def next_token_logits(model, ids):\n    return model(torch.tensor([ids])).logits[0, 0]",
    "02_batching": "def left_pad(prompts, pad_id):\n    return torch.tensor(prompts), torch.ones(len(prompts))",
    "04_kv_cache": "def causal_mask(cached, new):\n    return torch.ones(new, cached + new).tril().bool()",
}
SLOW_CHAT = """\
def reply(prompt):
    while not pathlib.Path("go").exists():
        time.sleep(0.05)
    return " Rome."
gallery.long_chats.ChatEditor(*gallery.chat_arguments(reply))"""


def failing_check(lesson, answer):
    return f"{answer}\ncheck = checker({lesson!r})\ncheck({answer.removeprefix('def ').partition('(')[0]})"


def text_diagrams():
    lessons = [nbformat.read(notebook_path(lesson), as_version=4) for lesson in lesson_names()]
    texts = [cell.source for lesson in lessons for cell in lesson.cells if cell.cell_type == "markdown"]
    return [diagram for text in texts for diagram in re.findall(r"```text\n.*?```", text, re.DOTALL)]


CELLS = {
    "setup": SETUP,
    **{scene.name: f"display(*gallery.SCENES[{index}].states())" for index, scene in enumerate(SCENES)},
    **{lesson: failing_check(lesson, answer) for lesson, answer in WRONG_ANSWERS.items()},
    "chat": SLOW_CHAT,
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("layout")) as lab:
        yield lab


@pytest.fixture(scope="module")
def page(lab):
    """A notebook of the lessons' text diagrams and of `CELLS`, all run."""
    metadata = {"tags": ["raises-exception"]}  # Or Run All would stop at the first failed check.
    cells = [nbformat.v4.new_code_cell(source, metadata=metadata) for source in CELLS.values()]
    cells.insert(0, nbformat.v4.new_markdown_cell("\n\n".join(text_diagrams())))
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    path = notebook_path("gallery", lab.folder)
    path.parent.mkdir()
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)
    with browser_page(lab.url("gallery"), NARROW, screenshot=lab.folder / "last.png") as page:
        expect(notebook(page).locator(".jp-CodeCell")).to_have_count(len(CELLS))
        wait_for_kernel(page)
        choose(page, "Run", "Run All Cells")
        for count, prompt in enumerate(notebook(page).locator(".jp-CodeCell .jp-InputPrompt").all(), 1):
            expect(prompt).to_have_text(f"[{count}]:")
        expect(page.locator("#filebrowser")).to_be_visible()
        yield page


def output(page, name):
    found = notebook(page).locator(".jp-CodeCell").nth(list(CELLS).index(name))
    found.evaluate("cell => cell.scrollIntoView()")
    return found.locator(".jp-OutputArea")


def faults_in_scenes(page):
    found = {}
    for scene in SCENES:
        shown = output(page, scene.name)
        expect(shown).not_to_contain_text("Loading widget")
        assert shown.locator(".jp-OutputArea-output").count(), scene.name
        assert not shown.locator("[data-mime-type$=stderr], [role=alert]").count(), shown.inner_text()
        found[scene.name] = faults(shown, flows=scene.flows)
    return {name: sentences for name, sentences in found.items() if sentences}


def test_the_gallery_has_every_picture():
    pieces = {"page", "controls"}  # The pictures are made of these.
    not_pictures = {
        *("plots.axes", "plots.log_axes", "plots.image", "continuous_batching.Step", "continuous_batching.simulate"),
        *("speculative_decoding.Pass", "speculative_decoding.passes_of", "speculative_decoding.speed_up"),
        *("scoring.chance_of_no_loss", "scoring.simulated_marks"),
        *("speed_limit.measure_machine", "speed_limit.fast_bytes", "your_engine.counting"),
    }
    defined = {
        f"{found.name}.{name}"
        for found in pkgutil.iter_modules(widgets.__path__)
        if found.name not in pieces
        for module in [import_module(f"{widgets.__name__}.{found.name}")]
        for name, value in inspect.getmembers(module, callable)
        if not name.startswith("_") and value.__module__ == module.__name__
    }
    assert defined - {scene.name for scene in SCENES} == not_pictures


def test_every_picture_is_whole_with_each_control_at_its_extremes(page):
    assert faults_in_scenes(page) == {}


def test_no_text_diagram_wraps(page):
    diagrams = notebook(page).locator(".jp-RenderedMarkdown")
    diagrams.evaluate("cell => cell.scrollIntoView()")
    expect(diagrams.locator("pre")).to_have_count(len(text_diagrams()))
    assert text_diagrams() and faults(diagrams) == []


@pytest.mark.parametrize("lesson", WRONG_ANSWERS)
def test_no_line_of_a_failed_check_wraps(page, lesson):
    message = output(page, lesson)
    expect(message.locator("[data-mime-type$=stderr]")).to_be_visible()
    assert "Traceback" not in message.inner_text() and message.inner_text().count("\n") > 2
    assert faults(message) == []


def test_a_double_click_makes_one_turn_and_undo_keeps_a_typed_question(lab, page):
    chat = output(page, "chat")
    boxes = chat.locator("textarea")

    def texts():
        return boxes.evaluate_all("boxes => boxes.map(box => box.value)")

    # Both clicks arrive before the kernel can disable the button, as they do when the kernel is busy or far away.
    chat.get_by_role("button", name="Send").evaluate("button => { button.click(); button.click(); }")
    expect(chat.get_by_role("button", name="Replying")).to_be_disabled()
    expect(chat.get_by_role("button", name="Undo")).to_be_disabled()
    boxes.first.fill("Typed during the reply.")
    (lab.folder / "gallery" / "go").touch()
    expect(chat).to_contain_text("·during·the·reply")  # The kernel got this after both clicks.
    assert texts()[0] == "Typed during the reply." and texts()[3:] == ["And that of Italy?", "Rome.", ""]

    boxes.last.fill(HTML)
    chat.get_by_role("button", name="Undo").click()
    expect(boxes).to_have_count(5)
    assert texts()[3:] == ["And that of Italy?", HTML]
    assert faults(chat, flows=True) == []


def test_every_picture_is_whole_in_the_dark_theme_in_a_wide_window(page):
    page.set_viewport_size({"width": WIDE, "height": 900})
    choose(page, "Settings", "Theme")
    page.locator(".lm-Menu").get_by_text("JupyterLab Dark", exact=True).click()
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    assert faults_in_scenes(page) == {}
