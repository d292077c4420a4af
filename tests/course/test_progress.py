"""The start page and lesson 14's parts, from a working folder as a learner leaves it."""

import json
import os
import re
import shutil

import nbformat
import pytest
import torch
from nbformat.v4 import new_code_cell, new_markdown_cell
from typer.testing import CliRunner

from helpers.cli import app
from helpers.course import progress, start_page
from helpers.course.definitions import define
from helpers.course.lessons import START_PAGE, lesson_names, notebook_path, solutions_folder
from helpers.course.parts import gather_parts
from helpers.course.short_decoder import LayerCache
from helpers.course.workspace import copy_lessons

pytestmark = pytest.mark.slow


def answer(folder, lesson, added=(), **sources):
    path = notebook_path(lesson, folder)
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        cell.source = sources.get(cell.id.partition("-")[2], cell.source)
    notebook.cells[2:2] = map(new_code_cell, added)
    nbformat.write(notebook, path)


def shown(folder):
    (cell,) = [cell for cell in nbformat.read(folder / START_PAGE, 4).cells if cell.id == start_page.CELL_ID]
    return cell.outputs[0].data["text/markdown"]


def start(folder):
    result = CliRunner().invoke(app, ["start", str(folder), "--no-lab"])
    assert result.exit_code == 0, result.output
    return result


def test_a_new_start_page_lists_every_lesson_and_the_four_problems(tmp_path):
    start(tmp_path)
    page = shown(tmp_path)
    assert page.startswith(f"**0 of {20 * len(lesson_names())} points.** Begin with [01 ")
    assert all(f"]({name}/{name}.ipynb)" in page for name in lesson_names())
    assert re.search(r"\| \[04 · The KV cache]\(04_kv_cache/04_kv_cache.ipynb\) \| \d+ min \| 0 of 20 \|", page)
    assert re.search(r"4-bit twin works \| \[06 .* \| \[08 · GPTQ gibberish]", page.partition("one problem")[2])


def test_start_keeps_the_learners_notes_and_runs_none_of_their_code_without_the_lab(tmp_path):
    start(tmp_path)
    notebook = nbformat.read(tmp_path / START_PAGE, 4)
    notebook.cells.append(new_markdown_cell("my notes"))
    nbformat.write(notebook, tmp_path / START_PAGE)
    answer(tmp_path, "04_kv_cache", rotate="while True: pass")
    start(tmp_path)
    assert "Go on with [04 " in shown(tmp_path) and "| ? of 20 | changed: run the cell |" in shown(tmp_path)
    assert nbformat.read(tmp_path / START_PAGE, 4).cells[-1].source == "my notes"


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"cells": 3}', '{"nbformat": 4, "cells": 3}'])
def test_a_damaged_start_page_is_left_alone_and_stops_nothing(tmp_path, damage):
    (tmp_path / START_PAGE).write_text(damage)
    (tmp_path / progress.SCORES).write_text(damage)
    assert "rename it" in start(tmp_path).output
    assert (tmp_path / START_PAGE).read_text() == damage and lesson_names(tmp_path) == lesson_names()


@pytest.mark.parametrize("layout", ["released", "other fields", "not marks"])
def test_scores_in_another_releases_layout_count_as_none(tmp_path, layout):
    start(tmp_path)
    answer(tmp_path, "04_kv_cache", rotate="rotate = None")
    (standing,) = progress.survey(tmp_path, ["04_kv_cache"], scoring=False).standings
    digest = progress._digest(standing.work)
    saved = {
        "released": {"04_kv_cache": {digest: {"rotate": "passed"}}},
        "other fields": {"lessons": {"04_kv_cache": {"digest": digest, "marks": [{"exercise": "rotate", "new": 1}]}}},
        "not marks": {"lessons": ["04_kv_cache"]},
    }
    (tmp_path / progress.SCORES).write_text(json.dumps(saved[layout]))
    start(tmp_path)
    assert "| ? of 20 | changed: run the cell |" in shown(tmp_path)


def test_a_lesson_that_is_gone_has_a_cure_and_no_link(tmp_path):
    start(tmp_path)
    notebook_path("04_kv_cache", tmp_path).unlink()
    (tmp_path / "Untitled.ipynb").write_text('{"cells": []}')
    page = start_page.progress(tmp_path).data
    assert "04_kv_cache.ipynb" not in page and "<code>decodelab fresh 04</code>" in page
    assert ">Untitled.ipynb</a>: The notebook is none of this course" in page


def test_lesson_14_finds_the_working_folder_from_any_depth(tmp_path, monkeypatch):
    start(tmp_path)
    (tmp_path / "done" / "last").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "done" / "last")
    assert set(gather_parts("..").whose.values()) == {"reference (not written yet)"}


def test_with_no_earlier_notebooks_every_part_is_the_reference(tmp_path):
    parts = gather_parts(tmp_path)
    assert set(parts.whose.values()) == {"reference (notebook not found)"}
    assert parts.cut_at_stop("ab", ["b"]) == ("a", True)


def test_a_function_is_taken_with_what_it_needs_and_without_the_experiments(tmp_path):
    cells = [
        "%matplotlib inline\n!echo hello\nfrom math import *\nimport missing_module",
        f"x = open({str(tmp_path / 'ran')!r}, 'w')\nprint(f(model))",
        "def broken(:",
        "BASE = {}\nBASE['a'] = 2\nBASE.update(b=5)\nSCALE = BASE['a'] * BASE['b']\nSCALE += 1",
        f"import os\nos.mkdir({str(tmp_path / 'ran')!r})",
        "def f(x):\n    return [helper(x) for _ in range(1)]\n\nf(undefined)",
        "def helper(x): return os and sqrt(x) * SCALE",
    ]
    assert define(["f"], cells, "notebook")["f"](4) == [22]
    assert not (tmp_path / "ran").exists()


ROTATE = """
def rotate(x, positions, frequencies):
    print("mine")
    return turned(*x.chunk(2, dim=-1), positions[:, None] * frequencies)
"""
HELPER = "def turned(a, b, t): return torch.cat([a * t.cos() - b * t.sin(), a * t.sin() + b * t.cos()], -1)"


@pytest.fixture(scope="module")
def worked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my course é")
    copy_lessons(folder)
    shutil.copy(notebook_path("01_generation_loop", solutions_folder()), notebook_path("01_generation_loop", folder))
    wrong = {"left_pad": "def left_pad(prompts, pad_id): return prompts, prompts"}
    wrong["cut_replies"] = "import beside\ndef cut_replies(*arguments): return beside.cut(*arguments)"
    experiment = f"print(__import__('os').getpid(), file=open({str(folder / 'experiments')!r}, 'a'), flush=True)"
    answer(folder, "02_batching", added=[experiment], **wrong)
    notebook_path("02_batching", folder).with_name("beside.py").write_text("cut = print")
    notebook_path("02_batching", folder).rename(folder / "02_batching" / "my padding.ipynb")
    notebook_path("03_chat_templates", folder).write_text("{")
    answer(folder, "04_kv_cache", added=[HELPER, "model(1)"], rotate=ROTATE, cache_bytes="turned = None")
    answer(folder, "05_long_chats", first_kept_turn="def first_kept_turn(lengths, budget): __import__('os')._exit(1)")
    os.utime(notebook_path("01_generation_loop", folder), (2e9, 2e9))
    return folder


def test_parts_are_the_learners_only_where_they_pass(worked, capsys):
    parts = gather_parts(worked)
    assert {name: parts.whose[name] for name in ("keep_top_p", "left_pad", "encode_once", "rotate", "attend")} == {
        "keep_top_p": "yours",
        "left_pad": "reference (it fails a check)",
        "encode_once": "reference (notebook unreadable)",
        "rotate": "yours",
        "attend": "reference (not written yet)",
    }
    assert parts.whose["first_kept_turn"] == "reference (it loops for ever, or crashes)"
    assert "`import beside`, and that import failed: ModuleNotFoundError" in parts.whose["cut_replies"]
    assert str(os.getpid()) not in (worked / "experiments").read_text().split(), "only scoring runs an experiment"
    assert parts.first_kept_turn([3, 3, 3, 3], 10) == 2

    x = torch.ones(1, 1, 1, 2)
    capsys.readouterr()
    parts.cached_attention(x, x, x, LayerCache(x, x), torch.ones(1))
    assert capsys.readouterr().out == "mine\n" * 2, "the reference's attention should run the learner's rotation"


def test_the_start_page_has_the_points_and_scores_only_what_changed(worked, capsys):
    start_page.write(worked, scoring=True)
    assert shown(worked).startswith(f"**23 of {20 * len(lesson_names())} points.** Go on with [02 ")
    assert "| 3 of 20 | next: `causal_mask` |" in shown(worked) and "| 20 of 20 | done |" in shown(worked)
    assert "<code>left_pad</code>, 0 of " in shown(worked) and "that import failed" in shown(worked)
    assert "<code>first_kept_turn</code>, 0 of " in shown(worked) and "killed the kernel" in shown(worked)
    assert "Not written yet: <code>causal_mask</code>" in shown(worked) and "decodelab fresh 03" in shown(worked)
    notebook_path("01_generation_loop", worked).rename(worked / "first.ipynb")
    capsys.readouterr()
    answer(worked, "04_kv_cache", rotate="def rotate(x, positions, frequencies): return x")
    start_page.write(worked, scoring=True)
    assert capsys.readouterr().out.startswith("Checking your work in 04 .")
    assert shown(worked).startswith(f"**20 of {20 * len(lesson_names())} points.**")
    assert re.search(r"]\(first.ipynb\) \| \d+ min \| 20 of 20", shown(worked))
