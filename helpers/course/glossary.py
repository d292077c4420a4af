"""Looks up a term of `glossary.md` from a notebook. On Colab, the lessons' links to that file lead nowhere."""

import difflib
import re
from pathlib import Path

from IPython.display import Markdown

from helpers.errors import UsageError

GLOSSARY = Path(__file__).with_name("glossary.md")


def entries() -> dict[str, str]:
    """Return each term's definition, in the glossary's order."""
    _introduction, *parts = re.split(r"^### (.+)\n", GLOSSARY.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return {term: definition.strip() for term, definition in zip(parts[::2], parts[1::2], strict=True)}


def define(words: str) -> Markdown:
    """Show the entry of every term that has these words, so that "mask" shows each kind of mask."""
    definitions = entries()
    singular = words.strip().removesuffix("s")
    has_the_words = re.compile(rf"\b{re.escape(singular)}s?\b", re.IGNORECASE)
    terms = [term for term in definitions if has_the_words.search(term)]
    if not terms:
        similar = difflib.get_close_matches(words, definitions)
        cure = f"Similar terms: {', '.join(similar)}." if similar else "Try another word of the term."
        raise UsageError(f"The glossary has no term {words!r}. {cure}")
    return Markdown("\n\n".join(f"**{term}**\n\n{definitions[term]}" for term in terms))
