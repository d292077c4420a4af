"""Running a part in processes of its own, so that a crash, a hang or a broken CUDA context costs only one test."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from pytest import ExitCode

from tests.gpu.records import NOT_RUN, RUNNING, Record, read_records

ROOT = Path(__file__).parents[2]
LOG_CHARACTERS = 8000


class Part(NamedTuple):
    name: str
    arguments: list[str]
    """What pytest is to run."""
    seconds: float
    """The part's time limit. A part also gets the time that earlier parts did not use."""
    test_seconds: float
    """The time limit of one test."""
    workers: int = 1


def run_part(part, folder, deadline):
    """Return a record of each test. `deadline` is a value of `time.monotonic`."""
    (folder / "collected").mkdir(parents=True)
    with ThreadPoolExecutor(part.workers) as pool:
        list(pool.map(lambda worker: keep_working(part, folder, deadline, worker), range(part.workers)))
    return read_records(folder) or [Record(part.name, details="The part had no time left.")]


def keep_working(part, folder, deadline, worker):
    """Start pytest again and again, until every test has been tried or the time is up."""
    log = folder / f"{worker}.log"
    command = [sys.executable, "-m", "pytest", "-p", "tests.gpu.worker", "-p", "no:cacheprovider", "--tb=short", "-q"]
    command += [f"--records={folder}", f"--worker={worker}", f"--test-seconds={part.test_seconds}"]
    command += [f"--basetemp={folder / f'tmp{worker}'}", *part.arguments]
    while time.monotonic() < deadline:
        tried_before = tried_by(worker, folder)
        status = run_until(command, log, deadline)
        printed = log.read_text(errors="replace")
        tried = [record for record in tried_by(worker, folder) if record not in tried_before]
        unfinished = [record for record in tried if record.outcome == RUNNING]
        ended_normally = status in (ExitCode.OK, ExitCode.TESTS_FAILED) and read_records(folder)
        if not tried and not ended_normally:
            unfinished = [Record(f"{part.name}: starting pytest", worker=worker)]
        for record in unfinished:
            record.outcome = "timed out" if status is None or "Timeout (" in printed else "crashed"
            ending = "The part's time ran out." if status is None else f"The process ended with status {status}."
            record.details = f"{ending}\n{shortened(printed)}"
            record.save(folder)
        got_ctrl_c = status in (ExitCode.INTERRUPTED, -signal.SIGINT)
        if got_ctrl_c or not tried or all(record.outcome != NOT_RUN for record in read_records(folder)):
            return


def tried_by(worker, folder):
    return [record for record in read_records(folder) if record.worker == worker and record.outcome != NOT_RUN]


def run_until(command, log, deadline):
    """Return the command's exit status, or None if it had to be killed. No process that it started is left running."""
    with log.open("w") as file:
        process = psutil.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    family = {process}
    try:
        while (status := process.poll()) is None and time.monotonic() < deadline:
            with suppress(psutil.NoSuchProcess):
                family.update(process.children(recursive=True))  # They can't be found once their parent has died.
            time.sleep(0.2)
        return status
    finally:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs([process], timeout=3)


def shortened(printed):
    """Keep both ends, since Python prints the innermost frame first after a crash, and last after an exception."""
    if len(printed) <= LOG_CHARACTERS:
        return printed
    return f"{printed[: LOG_CHARACTERS // 2]}\n[...]\n{printed[-LOG_CHARACTERS // 2 :]}"
