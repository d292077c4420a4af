"""Where the links of a page lead. That can change with each run that adds pages, so a link keeps its first target."""

from collections.abc import Collection
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup

from helpers.course import repository
from helpers.course.glossary import GLOSSARY

TARGET = "data-target"
CHECKOUT_FROM_LESSON = "../../"


def keep_targets(page: BeautifulSoup) -> None:
    """Turn each link to a file of the course into plain text, until `linked` finds where that file is on the web."""
    for link in page.select("main a[href]"):
        parts = urlsplit(str(link["href"]))
        if parts.path and not parts.scheme and not parts.netloc:
            link[TARGET] = link.attrs.pop("href")


def linked(html: str, lessons: Collection[str], address: str | None) -> str:
    """Link to the pages of `lessons`, and to the source in the repository at `address`. The rest stays plain text."""
    page = BeautifulSoup(html, "html.parser")
    for link in page.select(f"a[{TARGET}]"):
        link.attrs.pop("href", None)
        if destination := _destination(unquote(str(link[TARGET])), lessons, address):
            link["href"] = destination
    return str(page)


def _destination(target: str, lessons: Collection[str], address: str | None) -> str | None:
    file, _, term = target.partition("#")
    path = PurePosixPath(file)
    if path.name == GLOSSARY.name:
        return f"{GLOSSARY.stem}.html#{term}".removesuffix("#")
    if path.suffix == ".ipynb":
        return f"{path.stem}.html" if path.stem in lessons else None
    if address and target.startswith(CHECKOUT_FROM_LESSON):
        return repository.file_link(address, target.removeprefix(CHECKOUT_FROM_LESSON))
    return None
