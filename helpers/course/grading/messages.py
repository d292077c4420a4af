"""Laying out a check's message, for a terminal or as HTML.

A line that starts with a space belongs to a table or to code, and keeps its layout. Any other line is a paragraph.
"""

import re
import textwrap
from collections.abc import Iterator

from markupsafe import Markup, escape

MARKDOWN = re.compile(r"`(?P<code>[^`]+)`|(?<![\w*])\*(?P<em>[A-Za-z][A-Za-z ,'-]*)(?<! )\*(?![\w*])")
BLOCK = re.compile(r"^(?P<fixed> .*(?:\n+ .*)*)|^.+", re.MULTILINE)
FIXED_STYLE = "white-space:pre;overflow-x:auto;margin:0 0 1em 1em"


def headed(exercise: str, status: str, *parts: str) -> str:
    """A whole message, which opens as in "left_pad: not yet."."""
    return "\n\n".join(filter(None, [f"{exercise}: {status}.", *parts]))


def wrapped(message: str, width: int) -> str:
    """Wrap each paragraph between its words."""
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(line if line.startswith(" ") else wrapper.fill(line) for line in message.split("\n"))


def as_html(message: str) -> Markup:
    """A table or code scrolls sideways when it is too wide, and the browser wraps the paragraphs."""
    return Markup().join(_blocks(message))


def _blocks(message: str) -> Iterator[Markup]:
    for block in BLOCK.finditer(message):
        if not block["fixed"]:
            yield Markup("<p>{}</p>").format(prose(block[0]))
        elif block[0].strip():
            yield Markup('<pre style="{}">{}</pre>').format(FIXED_STYLE, textwrap.dedent(block[0]))


def prose(text: str) -> Markup:
    """Show `code` and *emphasis* as such. A Markdown library would also obey any link or HTML in a student's text."""

    def tagged(match: re.Match[str]) -> str:
        tag = str(match.lastgroup)
        return f"<{tag}>{match[tag]}</{tag}>"

    return Markup(MARKDOWN.sub(tagged, str(escape(text))))
