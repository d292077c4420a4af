"""The inside of a submission's process: an IPython shell that runs the code and trials it is sent, and answers in JSON.

It does a kernel's job without a kernel's sockets and kernelspecs, so it can be forked with torch already imported.
"""

import ctypes
import io
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from helpers.course.checking.checker import exercises_of
from helpers.course.checking.settings import reset_settings
from helpers.course.checking.watch import watch_new_threads
from helpers.course.grading.examiner import Examiner
from helpers.course.grading.process import Trial, kill_descendants

MAX_TEXT = 10_000  # Characters kept of what one statement prints or raises.
MAX_FILE_BYTES = 256 * 2**20
PR_SET_CHILD_SUBREAPER = 36


class _Shell(InteractiveShell):
    def system(self, command: str) -> None:
        """A `!pip install` would change the grader's environment, and a `!decodelab check` would never end."""
        print("Shell commands are not run in grading.")

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    getoutput = system  # type: ignore[assignment]
    enable_gui = showtraceback = showsyntaxerror = ask_exit = _nothing


class _Head(io.StringIO):
    def write(self, text: str) -> int:
        super().write(text[: max(0, MAX_TEXT - self.tell())])
        return len(text)


def serve(pipe: Connection, lesson: str, folder: str) -> None:
    _move_in(folder)
    _supervise(pipe, folder)
    shell = _Shell.instance(config=Config(HistoryManager={"enabled": False}), ipython_dir=folder, cache_size=0)
    exercises, pid = exercises_of(lesson), os.getpid()
    examiner = Examiner(exercises, shell.user_ns)
    watch_new_threads()
    reply: dict[str, Any] = {
        name: {known.name: known.explanation for known in exercise.mistakes} for name, exercise in exercises.items()
    }
    with suppress(EOFError, ConnectionError):
        while os.getpid() == pid:  # A copy that the learner's code forked must not answer too.
            pipe.send_bytes(json.dumps(reply).encode())
            request = pipe.recv()
            texts = _examine(examiner, request) if isinstance(request, Trial) else _run(shell, request)
            reply = {key: text[:MAX_TEXT].encode(errors="replace").decode() for key, text in texts.items()}
            _settle(folder)
    os._exit(0)


def _run(shell: InteractiveShell, source: str) -> dict[str, str]:
    with redirect_stdout(_Head()) as printed, redirect_stderr(printed):
        result = shell.run_cell(source)
    error = result.error_before_exec or result.error_in_exec
    reply = {"printed": "" if printed.closed else printed.getvalue()}
    return reply if error is None else reply | {"error": type(error).__name__, "message": str(error)}


def _examine(examiner: Examiner, trial: Trial) -> dict[str, str]:
    """A trial bypasses IPython, whose hooks let a notebook rewrite a cell or swallow its error."""
    try:
        verdict = examiner.examine(trial.exercise, trial.seed)
    except BaseException as error:  # An answer may raise KeyboardInterrupt, which a check lets through.
        return {"error": type(error).__name__, "message": str(error)}
    if verdict.passed:
        return {"printed": f"{trial.exercise}: passed.\n{trial.exercise}: passed on the hidden inputs too.\n"}
    found = {"message": verdict.detail, "status": verdict.status, "mistake": verdict.mistake or ""}
    return {"error": "CheckFailed"} | found


def _settle(folder: str) -> None:
    """Undo the settings that suit only the learner's own machine, such as a GPU as the default device."""
    reset_settings()
    if torch.get_num_threads() != 1:  # Idle threads spin, and would use up the processor time of a test.
        torch.set_num_threads(1)
    try:
        os.getcwd()
    except OSError:  # The notebook has deleted its current folder, and torch can't be imported from there.
        os.chdir(folder)


def _move_in(folder: str) -> None:
    """Work in the scratch folder, silently, and in a process group of our own."""
    os.chdir(folder)
    sys.path.append(folder)
    tempfile.tempdir = os.environ["TMPDIR"] = folder
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    if sys.platform != "win32":
        import resource

        os.setsid()
        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _supervise(pipe: Connection, folder: str) -> None:
    """See that nothing outlives the shell or the grader, however either of them ends.

    On Linux the shell goes on in a child, and this process stays behind to adopt its orphans and end them.
    """
    watcher = threading.Thread(target=_end_with_grader, args=(folder,), daemon=True)
    if sys.platform != "linux":
        watcher.start()
        return
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if shell := os.fork():
        pipe.close()
        watcher.start()
        os.waitpid(shell, 0)
        kill_descendants(psutil.Process())
        if _grader().is_alive():
            os._exit(0)
        watcher.join()


def _end_with_grader(folder: str) -> None:
    _grader().join()
    kill_descendants(psutil.Process())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _grader() -> BaseProcess:
    grader = multiprocessing.parent_process()
    assert grader is not None
    return grader
