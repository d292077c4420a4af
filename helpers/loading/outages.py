"""Noticing that the Hugging Face Hub can't be used, so that its client goes straight to the cache.

Otherwise the client retries each file for 23 seconds or more, even when the whole model is cached.
"""

import time
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url, model_info
from huggingface_hub.utils import validate_repo_id

TIMEOUT_SECONDS = 5
CACHE_SECONDS = 15  # One load makes several calls to the client, and they all use one check of the Hub.


@dataclass(frozen=True)
class Outage:
    cause: str
    cure: str


SWITCHED_OFF = Outage("the Hub can't be reached", "unset HF_HUB_OFFLINE")
UNREACHABLE = Outage("the Hub can't be reached", "connect once to download it")
INTERCEPTED = Outage("another server answers in place of the Hub", "sign in to this network and try again")
BUSY = Outage("the Hub is busy or down", "try again in a few minutes")

_answers: dict[str, tuple[float, Outage | None]] = {}
"""For each model, when the Hub was last asked about it, and the outage that was found."""


def outage_after_failure(name: str) -> Outage | None:
    """The outage under which a load began, or one that has begun since. The next load asks the Hub again."""
    _, known = _answers.pop(name, (0, None))
    outage = known or current_outage(name)
    _answers.pop(name, None)
    return outage


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, if a server answered."""
    return getattr(getattr(error, "response", None), "status_code", None)


def is_busy(status: int) -> bool:
    """Whether an HTTP status means that the same request may succeed later."""
    return status in (408, 429) or status >= 500


def current_outage(name: str) -> Outage | None:
    """Why the Hub can't serve `name` now. Return None if it can, or if `name` is a path."""
    if Path(name).exists() or not _is_hub_name(name):
        return None
    if constants.HF_HUB_OFFLINE:
        return SWITCHED_OFF
    if name not in _answers or time.monotonic() - _answers[name][0] > CACHE_SECONDS:
        found = _ask_for_a_file(name) or _ask_the_api(name)
        _answers[name] = time.monotonic(), found
    return _answers[name][1]


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def _ask_for_a_file(name: str) -> Outage | None:
    """A refusal, such as 404, is no outage: the Hub is there, and the load will report what it says."""
    try:
        metadata = get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=TIMEOUT_SECONDS)
    except Exception as error:  # Each release of the client has its own HTTP library, and so its own errors.
        status = status_of(error)
        if status is None:
            return UNREACHABLE
        if status == 511:  # Network Authentication Required.
            return INTERCEPTED
        return BUSY if is_busy(status) else None
    return None if metadata.commit_hash else INTERCEPTED


def _ask_the_api(name: str) -> Outage | None:
    """The API has a rate limit of its own. Any other failure is no outage, since a mirror may have no API."""
    try:
        model_info(name, timeout=TIMEOUT_SECONDS)
    except Exception as error:
        return BUSY if status_of(error) in (429, 503) else None
    return None
