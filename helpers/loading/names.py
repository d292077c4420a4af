"""How a model is named: by a folder, or by a repository on the Hugging Face Hub."""

import os
from os import PathLike

from helpers.errors import UsageError

Name = str | PathLike[str]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def course_model() -> str:
    """The chat model that lessons and commands use by default."""
    return os.environ.get("DECODELAB_MODEL") or DEFAULT_MODEL


def as_name(name_or_path: object) -> str:
    if not isinstance(name_or_path, str | PathLike) or not os.fspath(name_or_path):
        raise UsageError(f"{name_or_path!r:.60} names no model; pass a folder, or a Hub name such as {DEFAULT_MODEL}.")
    return os.path.expanduser(name_or_path)


def check_revision(name: str, revision: str | None) -> None:
    """Refuse a revision that would be ignored."""
    if revision is None:
        return
    if not isinstance(revision, str) or not revision:
        raise UsageError(f"revision is {revision!r}; pass the name of a branch or a tag, or a commit's hash.")
    if os.path.exists(name):
        kind = "folder" if os.path.isdir(name) else "file"
        raise UsageError(f"{name} is a {kind}, and only a model on the Hub has revisions; leave revision out.")
