"""Hiding what transformers and PEFT print while they load or save a model."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def quietly() -> Iterator[None]:
    """Hide warnings, and all progress bars except those of downloads. The caller must check the result itself."""
    from transformers.utils.logging import set_tqdm_hook

    def hidden_bar(factory: Any, args: Any, options: Any) -> Any:
        return factory(*args, **options | {"disable": True})

    previous_level = logging.root.manager.disable
    previous_hook = set_tqdm_hook(hidden_bar)
    logging.disable(max(previous_level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
        set_tqdm_hook(previous_hook)
