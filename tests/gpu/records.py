"""What the runner and its pytest processes share: a folder for each part, with a file for each test."""

import hashlib
import json
from dataclasses import asdict, dataclass, field

NOT_RUN, RUNNING = "not run", "running"


@dataclass
class Record:
    name: str
    position: int = -1
    outcome: str = NOT_RUN
    """In the end it is passed, skipped, failed, crashed, timed out, or not run."""
    details: str = ""
    """A traceback, or the reason for a skip."""
    seconds: float = 0.0
    worker: int | None = None
    figures: list = field(default_factory=list)

    @property
    def is_failure(self):
        return self.outcome not in ("passed", "skipped")

    def path(self, folder):
        return folder / f"{hashlib.sha256(self.name.encode()).hexdigest()}.json"

    def save(self, folder):
        """Replace the file in one step, since the process may be killed at any moment."""
        draft = self.path(folder).with_suffix(f".{self.worker}")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(self.path(folder))

    def announce(self, folder):
        """List a test that has yet to run. A record that is saved later takes its place."""
        self.save(folder / "collected")

    def claim(self, folder):
        """Take this test, unless another process took it first. That process may be running, or may have died."""
        try:
            self.path(folder).with_suffix(".claimed").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def read_records(folder):
    files = {path.name: path for path in [*folder.glob("collected/*.json"), *folder.glob("*.json")]}
    records = [Record(**json.loads(path.read_text())) for path in files.values()]
    return sorted(records, key=lambda record: record.position)
