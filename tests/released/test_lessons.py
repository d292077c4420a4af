import pytest

from tests.released import lessons
from tests.released.support import read_json, unpack


@pytest.mark.parametrize("folder", ["notebooks", "solutions"])
def test_every_exercise_keeps_its_name_signature_points_and_cells(release, folder):
    for lesson, exercises in read_json(release / "lessons.json").items():
        today = lessons.exercises_of(folder, lesson)
        assert {name: today.get(name) for name in exercises} == exercises, lesson


@pytest.mark.slow
def test_an_answered_lesson_gets_the_same_marks(release, tmp_path):
    recorded = read_json(release / "answered.json")
    today = lessons.marks(unpack(release / "answered.zip", tmp_path))
    assert {exercise: today.get(exercise) for exercise in recorded} == recorded
