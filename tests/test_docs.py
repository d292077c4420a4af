"""The docs' examples run, with tiny models in folders that bear the real ones' names, and their links work."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import helpers
from helpers.course.checking.judge import judge
from helpers.course.checks.generation_loop import cases, mistakes, reference
from helpers.course.tiny import plain_tokenizer
from tests.course.answers import generation_loop as answers
from tests.families import tokenizer_of
from tests.quant.support import WIDE, save_adapter
from tests.support import SMOL, save_tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    settings = WIDE | {"max_position_embeddings": 2048}
    for name in (SMOL, "HuggingFaceTB/SmolLM2-360M-Instruct", "meta-llama/Llama-3.1-8B-Instruct", "smol-package"):
        save_tiny(name, **settings)
    save_tiny("Qwen/Qwen3-0.6B", tokenizer=tokenizer_of("qwen"), **settings)
    save_tiny("tiiuae/falcon-7b", "falcon", plain_tokenizer(), **settings)
    save_adapter(helpers.load("tiiuae/falcon-7b").as_transformers(), "my-adapter")
    helpers.quantize_gptq(SMOL, "my-gptq-model", bits=8, method="rtn", act_order=False, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any("import helpers\n" in code for code in examples(page))], ids=lambda p: p.name
)
def test_examples_run_and_show_something(page, stand_ins, capsys):
    exec("\n".join(examples(page)), {})
    assert capsys.readouterr().out.strip()


def test_the_example_exercise_names_its_mistakes_and_accepts_its_answers():
    def appended(code, module, **imported):
        """Run `code` in a copy of the module's names, so that the real lesson gains no exercise."""
        namespace = vars(module) | imported
        exec(code, namespace)
        return SimpleNamespace(**namespace)

    right, wrong, listed, _cells, others = examples(ROOT / "docs" / "writing-exercises.md")
    ban_tokens = appended(right, reference).ban_tokens
    known = appended(wrong, mistakes, ban_tokens=ban_tokens)
    (exercise,) = appended(listed, cases, ban_tokens=ban_tokens, mistakes=known, EXERCISES=[]).EXERCISES
    assert len(exercise.mistakes) >= 3
    for mistake in exercise.mistakes:
        assert judge(exercise, mistake.function, {}).mistake == mistake.name
    for answer in appended(others, answers, RIGHT={}).RIGHT["ban_tokens"]:
        assert judge(exercise, answer, {}).passed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_advice_to_install_an_extra_keeps_the_install_editable():
    """Without -e, pip replaces the clone's install with a copy, which a later `git pull` doesn't reach."""
    texts = [path.read_text(encoding="utf-8") for path in [*PAGES, *ROOT.glob("helpers/**/*.py")]]
    commands = re.findall(r"pip install [^`\n]*\.\[\w+\]", "\n".join(texts))
    assert commands and all(" -e " in command for command in commands), commands
