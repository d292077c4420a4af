"""The ways in which one name or id gets written."""

import re
import unicodedata
from functools import cache


@cache
def folded(text: str) -> str:
    """Without case, accents, punctuation, or the zeros that a spreadsheet drops before a number and adds after it."""
    text = re.sub(r"^(\d+)[.,]00?$", r"\1", text)
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", text.casefold())).lstrip("0")


def first_name_first(name: str) -> str:
    last, _, first = name.partition(",")
    return f"{first.strip()} {last}".strip()


@cache
def any_order(name: str) -> frozenset[str]:
    """The folded name, starting from each of its words. Canvas's `doejane` is one of those for `Jane Doe`."""
    words = name.replace(",", " ").split()
    return frozenset(folded(" ".join(words[cut:] + words[:cut])) for cut in range(len(words))) - {""}
