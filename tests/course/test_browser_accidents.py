"""A learner's accidents, in one real JupyterLab that has no model and may not download one."""

import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.sign import NotebookNotary
from playwright.sync_api import expect

from helpers.course.figures.canvas import SHARPNESS, WIDTH
from helpers.course.lessons import CHECKOUT, lesson_number, notebook_path, solutions_folder
from tests.course.browser import (
    NEEDS_BROWSER,
    TOKEN,
    browser_page,
    cell,
    choose,
    jupyterlab,
    notebook,
    run,
    wait_for_kernel,
)

pytestmark = NEEDS_BROWSER
SOLVED, BLANK = "01_generation_loop", "05_long_chats"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("accidents")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "hub"), "HF_HUB_CACHE": str(scratch / "hub")}
    with jupyterlab(scratch, env=offline) as lab:
        solved = nbformat.read(notebook_path(SOLVED, solutions_folder()), as_version=4)
        for one in solved.cells:
            one.source = one.source.partition("\n### BEGIN HIDDEN")[0]
        nbformat.write(solved, notebook_path(SOLVED, lab.folder))
        yield lab


@pytest.fixture(scope="module")
def page(lab):
    with browser_page(lab.url(), width=1024) as page:
        yield page


@pytest.fixture
def visit(page, tmp_path):
    """Return a function that opens a lesson from the start page. The tests share one page, which is slow to load."""

    def open_lesson(lesson):
        page.get_by_role("tab", name="00_start_here").click()
        notebook(page).get_by_role("link", name=f"{lesson_number(lesson)} · ").first.click()
        expect(notebook(page).locator("h1")).to_contain_text(f"{lesson_number(lesson)} · ")
        wait_for_kernel(page)

    yield open_lesson
    page.screenshot(path=tmp_path / "last.png")


def test_after_a_restart_a_cell_says_what_to_run_first_and_a_typo_is_a_typo(page, visit):
    visit(BLANK)
    run(page, "def crop_cache", "import ipywidgets; ipywidgets.IntSlider()")  # The stub is gone.
    slider = cell(page, "IntSlider").locator(".jp-OutputArea-output")
    expect(slider.locator(".noUi-handle")).to_be_visible()
    choose(page, "Kernel", "Restart Kernel…")
    page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(slider.locator(".jupyter-widgets-disconnected")).to_be_visible()
    assert "Run this cell" in slider.evaluate("node => getComputedStyle(node, '::before').content")
    wait_for_kernel(page)

    advice = run(page, "check(crop_cache)")
    expect(advice).to_contain_text("1. the setup cell at the top of the lesson")
    expect(advice).to_contain_text(re.compile(r"def crop_cache\(.*raise NotImplementedError", re.DOTALL))
    run(page, "IntSlider", "chekc")
    expect(notebook(page)).to_contain_text("NameError: name 'chekc' is not defined")
    expect(run(page, "helpers.LanguageModel")).to_contain_text("model, tokenizer = demo.load_model()")


def test_an_interrupted_loop_is_named_and_the_next_demo_uses_the_reference(page, visit, lab):
    lesson, started = "02_batching", lab.folder / "started"
    visit(lesson)
    run(page, "check = checker")
    loop = f"while True: open({str(started)!r}, 'w').close(); time.sleep(0.1)"
    run(page, "def bucket_by_length", f"import time\ndef bucket_by_length(lengths, batch_size):\n    {loop}")
    message = run(page, "check(bucket_by_length)")
    while not started.exists():
        assert not message.inner_text().strip()
        page.wait_for_timeout(200)
    choose(page, "Kernel", "Interrupt Kernel")
    expect(message).to_contain_text("Your code was still running at line 3")
    expect(message).not_to_contain_text("Traceback")
    expect(run(page, 'check.best("bucket_by_length")')).to_contain_text("Running the reference for bucket_by_length")


def test_run_all_without_the_model_reaches_the_last_check(page, visit):
    visit(SOLVED)
    choose(page, "Run", "Run All Cells")
    expect(cell(page, "demo.load_model")).to_contain_text("is not on this machine")
    expect(cell(page, "check(safe_to_show)")).to_contain_text("safe_to_show: passed")
    expect(cell(page, "helpers.LanguageModel")).to_contain_text("Skipped: this demo needs the model")


def test_links_open_the_source_read_only_and_the_start_page(page, visit, lab):
    source = "helpers/decoding/prefix.py"
    first_line = (CHECKOUT / source).read_text(encoding="utf-8").partition("\n")[0]
    visit(BLANK)
    cell(page, "helpers.LanguageModel")
    notebook(page).get_by_role("link", name=source).click()
    expect(page.locator(".jp-FileEditor")).to_contain_text(first_line)
    expect(page.get_by_text("file is read-only")).to_be_visible()

    server = f"http://127.0.0.1:{lab.port}"
    assert first_line in page.request.get(f"{server}/files/{source}?token={TOKEN}").text()  # A link in a new tab.
    assert page.request.get(f"{server}/files/{BLANK}/{BLANK}.ipynb?token={TOKEN}").ok  # File > Download.
    api = f"{server}/api/contents/{source}?token={TOKEN}"
    assert page.request.put(api, data=page.request.get(api).json()).status == 403
    assert not (lab.folder / "helpers").exists()

    page.get_by_role("tab", name=BLANK).click()
    notebook(page).get_by_role("link", name="the start page").click()
    expect(notebook(page).locator("h1")).to_contain_text("decodelab")


def test_figures_show_plumbing_is_folded_and_a_term_opens_the_glossary(page, visit):
    visit(BLANK)
    figure = notebook(page).locator(".jp-RenderedMarkdown img").first
    figure.scroll_into_view_if_needed()
    expect(figure).to_have_js_property("naturalWidth", WIDTH * SHARPNESS)
    assert len(figure.get_attribute("alt").split()) >= 10
    expect(notebook(page).locator(".jp-InputPlaceholder").first).to_contain_text("@title")

    notebook(page).get_by_role("link", name="KV cache", exact=True).first.click()
    expect(page.locator(".jp-MarkdownViewer").get_by_role("heading", name="KV cache")).to_be_in_viewport()


def test_a_reopened_widget_says_to_run_its_cell(page, visit, lab):
    lesson = "04_kv_cache"
    saved = nbformat.read(notebook_path(lesson, lab.folder), as_version=4)
    view = {"application/vnd.jupyter.widget-view+json": {"model_id": "0" * 32, "version_major": 2, "version_minor": 0}}
    explorer = next(one for one in saved.cells if one.id == "04-mask-explorer")
    explorer.outputs = [nbformat.v4.new_output("display_data", view)]
    nbformat.write(saved, notebook_path(lesson, lab.folder))
    NotebookNotary(data_dir=str(lab.folder.parent / "data")).sign(saved)  # As when JupyterLab saves a cell that it ran.

    visit(lesson)
    output = cell(page, "mask_explorer").get_by_text("model not found")
    expect(output).to_have_css("font-size", "0px")
    assert "Run this cell" in output.evaluate("node => getComputedStyle(node, '::after').content")


def test_the_terminal_has_the_commands_and_the_menus_have_nothing_for_instructors(page, visit, lab):
    visit(BLANK)
    expect(page.get_by_text("Validate", exact=True).locator("visible=true")).to_have_count(1)
    expect(page.get_by_role("menuitem", name="Nbgrader")).to_have_count(0)
    expect(page.get_by_role("tab", name=re.compile("nbgrader", re.IGNORECASE))).to_have_count(0)

    choose(page, "File", "New")
    page.locator(".lm-Menu").get_by_text("Terminal", exact=True).click()
    page.locator(".jp-Terminal .xterm-screen").click()
    page.keyboard.type(f"(decodelab --help; which torchrun) > {lab.folder / 'said.txt'}; exit\n")
    expect(page.locator(".jp-Terminal")).to_have_count(0)
    said = (lab.folder / "said.txt").read_text(encoding="utf-8")
    assert "doctor" in said and str(Path(sys.executable).with_name("torchrun")) in said
