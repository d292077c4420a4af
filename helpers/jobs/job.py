"""A job from start to finish."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import rich.progress
from rich.console import Console

from helpers.decoding.engine import DEFAULT_BATCH_SIZE
from helpers.errors import UsageError
from helpers.jobs import team
from helpers.jobs.answering import Answerer, Record
from helpers.jobs.dealing import Dealer, count_copies
from helpers.jobs.launcher import Place
from helpers.jobs.progress import Progress, open_progress, progress_path, refuse_other_output
from helpers.jobs.rows import Answer, read_rows, survey
from helpers.jobs.settings import Settings
from helpers.loading.devices import pick_device
from helpers.text.templates import Template


@dataclass(frozen=True)
class Summary:
    rows: int
    kept: int
    """How many rows an earlier run had finished."""
    failed: int


def run_job(
    source: Path, out: Path, settings: Settings, device: str | None, batch_size: int | None, overwrite: bool
) -> Summary | None:
    """Answer every row of `source` that `out` lacks. Every process calls this, and process 0 gets the summary."""
    place, batch_size = Place.find(), batch_size or DEFAULT_BATCH_SIZE
    device = team.own_device(place, device)
    with team.joined(place, pick_device(device)), ExitStack() as files:
        if place.rank == 0:  # Before the wait for a model.
            prompts = files.enter_context(_private_copy(source, out, overwrite))
            count, digest = survey(prompts, str(source))
        options = settings.load(device)
        described = _same_everywhere(place, settings.describe(device))
        answerer = Answerer(options, settings.max_new_tokens, settings.seed, batch_size)
        if place.rank != 0:
            team.follow(answerer)
            return None

        described["input"] = f"{count} rows with hash {digest[:16]}"
        progress = files.enter_context(open_progress(out, described, overwrite))
        kept, rows = progress.done, read_rows(prompts)
        if settings.seed is not None and not settings.sampling.greedy:
            # Over finished rows too, which count as copies. A tokenizer can't serve two threads, so this has its own.
            rows = count_copies(rows, Template(deepcopy(options.template.tokenizer), settings.template))
        dealer = Dealer(
            (row for row in rows if not progress.has(row.index)), count - kept, place.world_size, batch_size
        )
        with _recording(progress, count) as record:
            team.lead(place, answerer, dealer.deal, record)
        return Summary(count, kept, progress.failed)


@contextmanager
def _private_copy(source: Path, out: Path, overwrite: bool) -> Iterator[IO[str]]:
    """Read the input once, into a nameless file beside the output: it may be a pipe, or be edited during the job.

    Whatever goes wrong with the job's files while this is open is explained here.
    """
    if not source.exists() or source.is_dir():
        raise UsageError(f"{source} is not a file; pass a JSON Lines file of prompts.")
    if any(path.exists() and path.samefile(source) for path in (out, progress_path(out))):
        raise UsageError(f"The job would write over its input, {source}; pass another --out.")
    if out.exists() and not out.is_file():
        raise UsageError(f"{out} is not a plain file, which a job needs in order to resume; pass another --out.")
    if not overwrite:
        refuse_other_output(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with (
            source.open(encoding="utf-8", errors="surrogateescape") as original,
            TemporaryFile("w+", encoding="utf-8", errors="surrogateescape", dir=out.parent) as copy,
        ):
            shutil.copyfileobj(original, copy)
            copy.seek(0)
            yield copy
    except (OSError, sqlite3.DatabaseError) as error:
        raise UsageError(
            f"The job's files can't be used ({error}); mend that, and run the same command again to go on."
        ) from error


def _same_everywhere(place: Place, described: dict[str, Any]) -> dict[str, Any]:
    """Each machine has its own command line and its own copy of the model."""
    first, *others = team.from_everyone(place, described)
    for rank, other in enumerate(others, start=1):
        if differing := [name for name in first | other if first.get(name) != other.get(name)]:
            raise UsageError(
                f"Processes 0 and {rank} differ in {', '.join(differing)}; give every node the same model and flags."
            )
    return first


@contextmanager
def _recording(progress: Progress, count: int) -> Iterator[Record]:
    """Yield a function that stores an answer, and moves the job's one progress bar."""
    columns = rich.progress.BarColumn(), rich.progress.MofNCompleteColumn(), rich.progress.TimeRemainingColumn()
    with rich.progress.Progress("Rows", *columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task("", total=count, completed=progress.done)

        def record(answer: Answer) -> None:
            progress.record(answer)
            bar.advance(task)

        yield record
