"""Finding a checkpoint, on disk or on the Hugging Face Hub, and saying why not."""

import errno
import logging
import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError

from helpers.errors import UsageError
from helpers.loading.outages import offline_during_outage, outage_after_failure, status_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISK_CURES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EACCES: "make that folder writable",
    errno.EROFS: "make that folder writable",
}


def course_model() -> str:
    """The chat model that lessons and commands use unless told otherwise."""
    return os.environ.get("DECODELAB_MODEL") or DEFAULT_MODEL


def find_file(name: str, filename: str) -> Path | None:
    """One small file of a folder or a Hub repository, if it has that file and can be reached."""
    if Path(name).exists():
        return Path(name, filename) if Path(name, filename).is_file() else None
    with explaining_failures(name), quietly():
        try:
            return Path(hf_hub_download(name, filename))
        except (OSError, ValueError, errors.EntryNotFoundError) as error:
            if _struck_a_download(error):  # The file exists, so going on without it would load something else.
                raise
            return None


def fetch_folder(name: str, patterns: list[str]) -> Path:
    """The folder itself, or one that holds a Hub repository's matching top-level files."""
    if Path(name).is_dir():
        return Path(name)
    with explaining_failures(name), quietly():
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a place to write a checkpoint, which becomes `out` only once it is complete."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} already exists; pass a new or empty folder, so that nothing is overwritten.")
    out = out.resolve()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-")
    except OSError as error:
        raise UsageError(f"{out} can't be written ({error.strerror}); pass another folder.") from error
    with scratch:
        yield Path(scratch.name)
        out.mkdir(exist_ok=True)
        for file in Path(scratch.name).iterdir():
            file.rename(out / file.name)


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back warnings, and every progress bar but a download's. The caller checks what they would warn of."""
    from transformers.utils.logging import set_tqdm_hook

    def hidden(factory: Any, args: Any, options: Any) -> Any:
        return factory(*args, **options | {"disable": True})

    level, hook = logging.root.manager.disable, set_tqdm_hook(hidden)
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        set_tqdm_hook(hook)


@contextmanager
def explaining_failures(name: str) -> Iterator[None]:
    """Turn what transformers and the Hub raise about a checkpoint into one sentence."""
    try:
        with offline_during_outage(name):
            yield
    except UsageError:
        raise
    except SafetensorError as error:
        cure = "copy or save it again" if Path(name).is_dir() else f"run `hf download {name} --force-download`"
        raise UsageError(f"A safetensors file of {name} is cut short or damaged ({error}); {cure}.") from error
    except Exception as error:
        is_about_files = isinstance(error, OSError | ValueError | errors.StrictDataclassError)
        if not is_about_files and not _struck_a_download(error):
            raise
        raise UsageError(_explain(name, error)) from error


def _explain(name: str, error: BaseException) -> str:
    causes = _causes(error)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    reason = _first_line(error)
    not_downloaded = why_not_downloaded(name, reason)
    if Path(name).is_dir():
        return f"The folder {name} can't be loaded ({reason}); pass one written by save_pretrained, with its tokenizer."
    if caused_by(errors.GatedRepoError):
        return f"{name} is gated; accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
    if caused_by(errors.HFValidationError):
        return f"{name} is neither a folder nor a Hub name; check the path, or pass a name such as {DEFAULT_MODEL}."
    if caused_by(errors.RepositoryNotFoundError) or {401, 403, 404} & set(map(status_of, causes)):
        return (
            f"{name} is not a folder here, nor a model that the Hub will serve you; "
            "check the spelling, and if it is gated or private, get access and run `hf auth login`."
        )
    for number, cure in DISK_CURES.items():
        if any(os.strerror(number) in str(cause) for cause in causes):  # By its text, since Xet's errors have no errno.
            return (
                f"{name} can't be saved in {constants.HF_HUB_CACHE} ({os.strerror(number)}); "
                f"{cure}, or set HF_HUB_CACHE to another folder, and try again."
            )
    if _struck_a_download(error):
        return (
            f"The download of {name} was cut short ({_first_line(causes[-1])}); try again. "
            "The files that arrived whole are kept."
        )
    if not_downloaded:
        return not_downloaded
    if caused_by(errors.LocalEntryNotFoundError, ConnectionError):
        return f"The Hub failed to send a file of {name}; try again."
    return f"{name} can't be loaded ({reason}); pass a causal language model in transformers' format."


def why_not_downloaded(name: str, reason: str) -> str | None:
    """If an outage can explain why `name` doesn't load, say so. `reason` is what the loader complained of."""
    outage = outage_after_failure(name)
    if outage is None:
        return None
    if isinstance(try_to_load_from_cache(name, "config.json"), str):
        state = f"may be only partly downloaded ({reason}),"
    else:
        state = "is not on this machine"
    return (
        f"{name} {state} and {outage.cause}; {outage.cure}, or pass a folder that holds it "
        "(the exercises and their checks need no model)."
    )


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes


def _struck_a_download(error: BaseException) -> bool:
    """Go by where an error was raised: its type depends on the client's HTTP library, and on whether Xet is used."""
    frames = (frame for cause in _causes(error) for frame, _ in traceback.walk_tb(cause.__traceback__))
    return any(frame.f_code.co_name in ("http_get", "xet_get") for frame in frames)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".: ") or type(error).__name__
