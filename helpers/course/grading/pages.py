"""The templates of the report and the feedback, and how a check's message is shown in them."""

import re

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

MARKDOWN = re.compile(r"`(?P<code>[^`]+)`|(?<![\w*])\*(?P<em>[A-Za-z][A-Za-z ,'-]*)(?<! )\*(?![\w*])")


def render(template: str, **values: object) -> bytes:
    return _pages.get_template(template).render(**values).encode()


def _prose(text: str) -> Markup:
    """Show `code` and *emphasis* as such. A Markdown library would also obey any link or HTML in a student's text."""

    def tagged(match: re.Match[str]) -> str:
        tag = str(match.lastgroup)
        return f"<{tag}>{match[tag]}</{tag}>"

    return Markup(MARKDOWN.sub(tagged, str(escape(text))))


def _paragraphs(message: str) -> list[tuple[bool, str]]:
    """Split a message, less its heading. Each part comes with whether its columns line up, and so must not wrap."""
    parts = [part for part in message.split("\n\n")[1:] if part.strip()]
    return [(re.search(r"^ ", part, re.MULTILINE) is not None, part) for part in parts]


_pages = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_pages.filters.update(number=lambda value: f"{round(value, 2):g}", prose=_prose, paragraphs=_paragraphs)
