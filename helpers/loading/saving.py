"""Writing a checkpoint so that a failure leaves no half-written folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from helpers.errors import UsageError


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a temporary folder. If the block ends without an error, move that folder's files into `out`."""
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
