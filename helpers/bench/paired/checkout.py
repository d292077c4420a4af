"""One side of a comparison: a checkout, its worker process and its exported packages."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from helpers.bench.contenders import quant_of
from helpers.bench.subject import Subject
from helpers.errors import UsageError

WORKER_SCRIPT = Path(__file__).with_name("worker.py")


@dataclass
class Checkout:
    root: Path
    subject: Subject
    worker: "subprocess.Popen[str]"

    def call(self, method: str, **arguments: Any) -> Any:
        """Call a method of the worker's `Server`, and wait for its result."""
        assert self.worker.stdin and self.worker.stdout
        with suppress(BrokenPipeError):  # A dead worker is reported below.
            print(json.dumps([method, arguments]), file=self.worker.stdin, flush=True)
        line = self.worker.stdout.readline()
        if not line:
            raise ChildProcessError(f"The process that runs {self.root} has stopped; its own error is printed above.")
        answer = json.loads(line)
        if "refusal" in answer:
            raise UsageError(f"{self.root}: {answer['refusal']}")
        return answer["result"]

    def model(self, contender: str, ignore_eos: bool = True) -> dict[str, Any]:
        """Return the arguments with which the worker loads a contender."""
        options = {"device": str(self.subject.device), "ignore_eos": ignore_eos}
        if contender.startswith("package"):
            return options | {"name_or_path": str(self._package(contender))}
        fast = contender.startswith("fast")
        return options | {"name_or_path": self.subject.model, "fast": fast, "quant": quant_of(contender)}

    def _package(self, contender: str) -> Path:
        """Export with this checkout's own code, in another process so that the worker holds no compiler's memory."""
        path = self.subject.path_for(f"{contender}-{_source_digest(self.root)}")
        if not path.exists():
            options = {"quant": quant_of(contender), "device": str(self.subject.device)}
            with started(self.root, self.subject) as exporter:
                exporter.call("export", model=self.subject.model, out=str(path), **options)
        return path


@contextmanager
def started(root: Path, subject: Subject) -> Iterator[Checkout]:
    """Start a worker that imports `helpers` from `root`, and end the worker afterwards."""
    command = [sys.executable, "-P", str(WORKER_SCRIPT), str(root)]  # -P keeps the script's folder off sys.path.
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    try:
        yield Checkout(root, subject, worker)
    finally:
        worker.communicate()  # The worker ends when its input is closed.


@cache
def _source_digest(root: Path) -> str:
    """Identify the library's source, so that `--keep` never offers a package that other code exported."""
    digest = hashlib.sha256()
    for path in sorted((root / "helpers").rglob("*")):
        if path.suffix in (".py", ".cpp", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
