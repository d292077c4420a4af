"""A check's message is wrapped once, between words, and its tables keep their layout."""

from bs4 import BeautifulSoup

from helpers.course import validating
from helpers.course.grading.messages import as_html, wrapped
from helpers.course.grading.scoring import Mark

TABLE = "  expected  [[0, 0, 5], [1, 2, 3]]\n\n  yours     [[5, 0, 0], [1, 2, 3]] <b>"
MESSAGE = f"It printed:\n{TABLE}\n\nMistake: right-padded.\nThe `left_pad` of a well-known <i>batch</i> goes first."


def test_a_terminal_gets_whole_words_and_whole_rows():
    lines = wrapped(MESSAGE, 16).replace(TABLE, "TABLE").split("\n")
    assert lines == [
        *("It printed:", "TABLE", "", "Mistake:", "right-padded."),
        *("The `left_pad`", "of a well-known", "<i>batch</i>", "goes first."),
    ]
    assert wrapped("see /a/long/path/to/a-file.ipynb", 16) == "see\n/a/long/path/to/a-file.ipynb"


def test_a_page_gets_paragraphs_and_one_block_for_a_table_and_obeys_no_markup():
    page = BeautifulSoup(as_html(MESSAGE), "html.parser")
    assert [tag.name for tag in page.find_all()] == ["p", "pre", "p", "p", "code"]
    assert page.pre.text == "expected  [[0, 0, 5], [1, 2, 3]]\n\nyours     [[5, 0, 0], [1, 2, 3]] <b>"
    assert page.find_all("p")[-1].text == "The left_pad of a well-known <i>batch</i> goes first."


def test_validates_dialog_gets_the_failures_wrapped_and_escaped(monkeypatch, tmp_path):
    marks = [Mark("right", 1, 1, "passed", ""), Mark("wrong", 0, 1, "not yet", "word " * 40 + "<b>")]
    monkeypatch.setattr(validating, "check_apart", lambda paths: {"lesson": marks})
    (failed,) = validating.validate(tmp_path / "mine.ipynb")["value"]["failed"]
    assert failed["source"] == "check(wrong)" and failed["error"].endswith("word &lt;b&gt;")
    assert max(map(len, failed["error"].split("\n"))) <= validating.COLUMNS
    marks.pop()
    assert validating.validate(tmp_path / "mine.ipynb") == {"success": True, "value": {}}
