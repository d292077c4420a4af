import pytest
from bs4 import BeautifulSoup
from rich.console import Console
from typer.testing import CliRunner

from helpers import UsageError
from helpers.cli import app
from helpers.course.site import export


@pytest.mark.slow
def test_a_page_has_solutions_outputs_and_formulas_and_needs_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("DECODELAB_QUICK", "1")
    result = CliRunner().invoke(app, ["site", "--out", str(tmp_path), "--lesson", "4"])
    assert result.exit_code == 0, result.output
    index, lesson = (
        BeautifulSoup((tmp_path / f"{name}.html").read_text(encoding="utf-8"), "html.parser")
        for name in ("index", "04_kv_cache")
    )
    code, outputs = (
        " ".join(e.text for e in lesson.select(kind)) for kind in (".jp-InputArea-editor", ".jp-OutputArea")
    )
    assert "angles = positions" in code and "###" not in code and "hidden=True" not in code
    assert "The tokens are the same" in outputs and "The largest batch" in outputs  # The second is in a widget.
    assert lesson.select("math mfrac") and "$$" not in lesson.main.text
    for page in (index, lesson):
        assert not page.select("script, link, [src^=http]")
        assert page.select("a[href]") and all((tmp_path / a["href"]).is_file() for a in page.select("a[href]"))


def test_a_folder_of_other_files_is_not_written_over(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(UsageError, match="choose a new folder"):
        export(tmp_path, ["01_generation_loop"], Console())
    assert (tmp_path / "index.html").read_text() == "mine"
