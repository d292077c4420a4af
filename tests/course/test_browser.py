"""A learner's first minutes, in real JupyterLab. It needs Chromium on the PATH."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
PATIENCE = 240_000  # Milliseconds. The first demo may have to download its model.

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")]


@pytest.fixture
def lab(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    home = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind.lower()) for kind in ("CONFIG", "DATA", "RUNTIME")}
    command = [sys.executable, "-m", "helpers", "start", str(tmp_path / "work"), "--no-browser", "--port", str(port)]
    log = tmp_path / "lab.log"
    with log.open("w") as stderr:
        server = subprocess.Popen(command, env=os.environ | home | {"JUPYTER_TOKEN": "test"}, stderr=stderr)
    try:
        while "is running at" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/?token=test"
    finally:
        server.terminate()
        server.wait(30)


@pytest.fixture
def page(lab, tmp_path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[*QUIET.split(), "--disable-sync"])
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        page.goto(lab)
        yield page
        page.screenshot(path=tmp_path / "last.png")


def cell(page, text):
    found = page.locator(".jp-CodeCell", has=page.locator(".cm-content", has_text=text)).first
    found.scroll_into_view_if_needed()
    return found


def run(page, text, replacement=None):
    target = cell(page, text)
    target.locator(".cm-content").click()
    if replacement:
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.insert_text(replacement)
    page.keyboard.press("ControlOrMeta+Enter")
    return target.locator(".jp-OutputArea")


def test_a_learner_errs_is_told_why_mends_it_explores_validates_and_sees_the_points(page):
    start_page = page.locator(".jp-Notebook").first
    expect(start_page).to_contain_text(re.compile(r"\b0 of \d+ points\. Begin with"))
    start_page.get_by_role("link", name="The generation loop").first.click()
    lesson = page.locator(".jp-Notebook", has_text="How a lesson works")
    expect(lesson.locator("h1")).to_be_visible()
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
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
