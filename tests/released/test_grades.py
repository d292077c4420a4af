import pytest

from tests.released import grades
from tests.released.support import decodelab, files_in, unpack

CORRECTED = {"106": "Max Missing"}  # f12c260 called a missing student by their Canvas number, though it had the name.


@pytest.mark.slow
def test_a_grades_folder_loses_nothing_when_its_uploads_are_graded_again(release, tmp_path):
    """The roster and the due date must be remembered, and canvas.zip must not displace the second upload."""
    inputs = unpack(release / "grades-inputs.zip", tmp_path / "inputs")
    grades.set_file_times(inputs)
    out = unpack(release / "grades.zip", tmp_path / "grades")
    rows, gradebook = grades.read_rows(out), grades.read_gradebook(out)
    for row in rows:
        if row["student"] in CORRECTED:
            row["student"] = row["nbgrader_id"] = CORRECTED[row["student"]]
    submitted, autograded = files_in(out / "submitted"), files_in(out / "autograded")

    for arguments in (["moodle.zip", "--file-times"], ["canvas.zip"], ["folder", "--file-times"]):
        (out / "grades.csv").unlink()
        decodelab("grade", *arguments, "--out", out, "--jobs", 1, cwd=inputs)

        assert sorted(grades.read_rows(out), key=str) == sorted(rows, key=str), arguments
        assert gradebook - grades.read_gradebook(out) == set(), arguments
        now = files_in(out / "submitted")
        assert [name for name, data in submitted.items() if now.get(name) != data] == [], arguments
        assert autograded.keys() <= files_in(out / "autograded").keys(), arguments
