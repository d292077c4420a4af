"""Finding overflow, clipping and wrapped diagrams in a page that a browser shows."""

from pathlib import Path

from playwright.sync_api import Locator

SCRIPT = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")


def faults(part: Locator, may_scroll: bool = False, flows: bool = False) -> list[str]:
    """A sentence for each fault in one part of a page. `layout.js` explains the options."""
    return part.evaluate(SCRIPT, {"mayScroll": may_scroll, "flows": flows})
