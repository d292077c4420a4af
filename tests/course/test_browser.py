"""A learner's first minutes, in real JupyterLab. It needs Chromium on the PATH."""

import re

import pytest
from playwright.sync_api import expect

from tests.course.browser import NEEDS_BROWSER, browser_page, choose, jupyterlab, run, wait_for_kernel

pytestmark = NEEDS_BROWSER


@pytest.fixture
def page(tmp_path):
    with jupyterlab(tmp_path) as lab, browser_page(lab.url(), screenshot=tmp_path / "last.png") as page:
        yield page


def test_a_learner_errs_is_told_why_mends_it_explores_validates_and_sees_the_points(page):
    start_page = page.locator(".jp-Notebook").first
    expect(start_page).to_contain_text(re.compile(r"\b0 of \d+ points\. Begin with"))
    start_page.get_by_role("link", name="The generation loop").first.click()
    lesson = page.locator(".jp-Notebook", has_text="How a lesson works")
    expect(lesson.locator("h1")).to_be_visible()
    wait_for_kernel(page)
    choose(page, "Run", "Run All Cells")
    expect(lesson).to_contain_text("next_token_logits: not written yet")
    expect(lesson).not_to_contain_text("Traceback")

    answer = "def next_token_logits(model, ids):\n    return model(torch.tensor([ids])).logits[0, {}]"
    run(page, "def next_token_logits", answer.format(0))
    expect(run(page, "check(next_token_logits)")).to_contain_text("Mistake: first position")
    run(page, "def next_token_logits", answer.format(-1))
    expect(run(page, "check(next_token_logits)")).to_contain_text("next_token_logits: passed")

    explorer = run(page, "sampling_explorer")
    expect(explorer).to_contain_text("can still be drawn")
    expect(explorer).not_to_contain_text("ruled out")
    explorer.locator(".noUi-handle").nth(1).press("Home")
    expect(explorer).to_contain_text(re.compile(r"can still be drawn: 1\b(?!,)"))

    page.get_by_text("Validate", exact=True).locator("visible=true").click()
    results = page.locator(".jp-Dialog")
    expect(results).to_contain_text("greedy_generate: not written yet")
    expect(results).not_to_contain_text("check(next_token_logits)")

    results.get_by_role("button", name="OK").click()  # Validate has saved the lesson.
    page.get_by_role("tab", name="00_start_here").click()
    expect(run(page, "start_page import")).to_contain_text(re.compile(r"\b2 of \d+ points\. Go on with 01"))
