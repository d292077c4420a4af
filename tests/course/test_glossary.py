"""The glossary's order, and looking a term up where the lessons' links don't work."""

import re

import nbformat
import pytest

from helpers.course.glossary import GLOSSARY, define, entries
from helpers.course.lessons import lesson_names, notebook_path
from helpers.errors import UsageError


def terms_shown(words):
    return re.findall(r"^\*\*(.+)\*\*$", define(words).data, re.MULTILINE)


def test_the_terms_are_in_order_and_none_is_repeated():
    headings = re.findall(r"^### (.+)", GLOSSARY.read_text(encoding="utf-8"), re.MULTILINE)
    assert headings == sorted(entries(), key=str.lower)


def test_every_term_shows_its_whole_entry():
    for term, definition in entries().items():
        assert definition.endswith(".*"), f"{term} doesn't end with its lesson"
        assert f"**{term}**\n\n{definition}" in define(term).data


@pytest.mark.parametrize(
    ("words", "term"), [("Greedy", "greedy decoding"), ("ids", "token id"), (" kl ", "KL divergence")]
)
def test_one_word_of_a_term_finds_it_in_any_case_or_number(words, term):
    assert term in terms_shown(words)


def test_a_word_finds_each_term_that_has_it_and_no_term_that_has_only_its_letters():
    assert {"attention mask", "causal mask", "loss mask"} <= set(terms_shown("mask"))
    assert "hidden state" not in terms_shown("id")


@pytest.mark.parametrize(("words", "cure"), [("cropped", "Similar terms: cropping"), ("[(", "Try another word")])
def test_an_unknown_word_gets_a_cure(words, cure):
    with pytest.raises(UsageError, match=cure):
        define(words)


def test_the_code_in_the_note_for_colab_runs():
    title = nbformat.read(notebook_path(lesson_names()[0]), as_version=4).cells[0].source
    imports, call = re.search(r"```python\n(.+)\n\n(.+)\n```", title).groups()
    namespace = {}
    exec(imports, namespace)
    assert "**logits**" in eval(call, namespace).data
