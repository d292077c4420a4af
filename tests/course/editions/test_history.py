"""The record of published cells."""

import json

import pytest

from helpers.course import publishing, repository
from helpers.course.editions import history, recording
from helpers.course.editions.history import STAMP, History, edition_of, recorded
from helpers.course.lessons import lesson_names, notebook_path
from tests.course.editions.earlier import FILES, KV_CACHE, installed

CURE = "run `python -m helpers.course.publishing`"


def is_recorded(lesson, data):
    return recorded(lesson).including(json.loads(data)["cells"]) == recorded(lesson)


@pytest.mark.parametrize("lesson", lesson_names())
def test_the_record_is_not_stale(lesson):
    assert is_recorded(lesson, notebook_path(lesson).read_bytes()), CURE
    assert installed(lesson).notebook.metadata[STAMP] == installed(lesson).edition, CURE


@pytest.mark.slow
def test_the_record_has_every_commit_that_this_clone_has():
    for lesson in lesson_names():
        assert all(is_recorded(lesson, data) for data in recording.committed(lesson) if data), f"{lesson}: {CURE}"


def test_the_record_has_the_earlier_editions():
    for name, data in FILES.items():
        if name.endswith(".ipynb"):
            assert is_recorded(name.partition("/")[2].removesuffix(".ipynb"), data), name


@pytest.mark.slow
def test_a_handouts_address_makes_no_other_edition():
    handout = json.loads(publishing.learner_version(KV_CACHE, "https://example.org/a/b"))
    assert edition_of(handout["cells"]) == edition_of(json.loads(publishing.learner_version(KV_CACHE))["cells"])


@pytest.mark.slow
def test_only_publishing_every_lesson_adds_to_the_record(tmp_path, monkeypatch, request):
    request.addfinalizer(recorded.cache_clear)
    recorded.cache_clear()
    monkeypatch.setattr(history, "PUBLISHED", tmp_path)
    monkeypatch.setattr(publishing, "RELEASED", tmp_path)
    monkeypatch.setattr(publishing, "lesson_names", lambda folder: [KV_CACHE])
    monkeypatch.setattr(publishing, "_redraw_figures", lambda lesson: None)
    monkeypatch.setattr(repository, "CHECKOUT", tmp_path)  # It has no git history.
    old = History().including(json.loads(FILES[f"f12c260/{KV_CACHE}.ipynb"])["cells"])
    history.record_path(KV_CACHE).write_text(str(old))

    publishing.publish(["4"])
    assert recorded(KV_CACHE) == old
    publishing.publish([])
    assert recorded(KV_CACHE) == old.including(installed(KV_CACHE).notebook.cells)


BROKEN = "def step(model):\n    # This code has a fault.\n    model.learn()"


@pytest.mark.parametrize(
    ("source", "holds_blank"),
    [
        (BROKEN, True),
        (f"import math\n\n{BROKEN}  \n\nstep(1)", True),
        (f"{BROKEN}.again()", False),
        (f"{BROKEN}\n    model.forget()", False),
    ],
)
def test_broken_code_is_a_blank_until_it_is_changed_or_continued(source, holds_blank):
    cell = {"id": "90-step", "cell_type": "code", "source": BROKEN, "metadata": {"nbgrader": {"solution": True}}}
    assert bool(History().including([cell]).blank_in(source)) == holds_blank
