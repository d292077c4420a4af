"""A renamed lesson with a duplicated answer, in real JupyterLab: the cell, Validate and the start page explain it."""

import pytest
from playwright.sync_api import expect

from helpers.course.lessons import CHECKOUT, lesson_names
from tests.course.browser import NEEDS_BROWSER, browser_page, cell, jupyterlab, notebook, run, wait_for_kernel
from tests.grading.submissions import Work

pytestmark = NEEDS_BROWSER
RIGHT = "def next_token_logits(model, ids):\n    return model(torch.tensor([ids])).logits[0, -1]"
THEIR_TEXT = r"<img src=x> [a](b) costs $1 and $2, \(x\) **twice** &amp; \begin{a}b\end{a}"
NAME = "week 1/my loop (1) #2 é.ipynb"
WIDEST = """page => Math.max(...[page, ...page.querySelectorAll(".jp-OutputArea-output, details, p")]
    .map(element => element.scrollWidth - element.clientWidth))"""


@pytest.fixture
def page(tmp_path):
    work = Work("01_generation_loop", CHECKOUT)
    work.unsolve(*work.names[4:]).write("next_token_logits", RIGHT.replace("-1", "0"))
    work.write("to_probabilities", work.source("to_probabilities").replace("/ temperature", "* temperature"))
    work.first_do("keep_top_k", f"print({THEIR_TEXT!r} + '\\n\\n# ' + 'wide ' * 40); return args[0]")
    work.write("keep_top_p", f"def fail(): raise ValueError({THEIR_TEXT!r})\nkeep_top_p = fail()")
    (tmp_path / "work" / NAME).parent.mkdir(parents=True)
    (tmp_path / "work" / NAME).write_bytes(bytes(work))
    with jupyterlab(tmp_path) as lab, browser_page(lab.url(), 1024, tmp_path / "last.png") as page:
        yield page


def test_the_start_page_says_why_each_point_was_lost_and_validate_agrees(page):
    start_page = notebook(page)
    expect(start_page).to_contain_text(f"3 of {20 * len(lesson_names())} points.")
    messages = start_page.locator("details", has_text=", 0 of")
    expect(messages).to_have_count(4)
    expect(messages.locator("pre").first).to_be_hidden()
    for summary in messages.locator("summary").all():
        summary.click()
    for tag in ("p", "pre"):
        expect(messages.locator(tag, has_text=THEIR_TEXT).first).to_be_visible()
    expect(messages.locator("img, a, strong, h1, mjx-container")).to_have_count(0)
    assert start_page.evaluate(WIDEST) <= 1

    start_page.get_by_role("link", name="The generation loop").first.click()
    expect(notebook(page)).to_contain_text("How a lesson works")
    wait_for_kernel(page)
    run(page, "check = checker")
    cell(page, "def next_token_logits").locator(".cm-content").click()
    page.get_by_role("button", name="Create a duplicate of this cell below").locator("visible=true").click()
    expect(notebook(page).locator(".cm-content", has_text="def next_token_logits")).to_have_count(2)
    run(page, "def next_token_logits", RIGHT)
    expect(run(page, "check(next_token_logits)")).to_contain_text("next_token_logits: passed")

    page.get_by_text("Validate", exact=True).locator("visible=true").click()
    results = page.locator(".jp-Dialog")
    expect(results).to_contain_text("The following cell failed")
    expect(results).to_contain_text("The lowest one counts")
    expect(results).to_contain_text(THEIR_TEXT)
    expect(results).not_to_contain_text("check(greedy_generate)")
    results.get_by_role("button", name="OK").click()

    page.get_by_role("tab", name="00_start_here").click()
    expect(run(page, "start_page import").get_by_text("The lowest one counts")).to_be_visible()
