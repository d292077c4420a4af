"""What recording a release and testing against it share."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

HERE = Path(__file__).parent
RELEASES = sorted(path for path in HERE.iterdir() if path.is_dir() and not path.name.startswith(("_", ".")))


def checkout():
    """The checkout whose `helpers` is imported: this one in a test, and the release's while it is recorded."""
    import helpers

    return Path(helpers.__file__).parents[1]


def environment():
    return os.environ | {
        "PYTHONPATH": str(checkout()),
        "DECODELAB_SEED": "released",
        "OMP_NUM_THREADS": "1",
        "TZ": "UTC",  # The times in a zip have no zone.
    }


def command_line(arguments):
    return [sys.executable, "-m", "helpers", *map(str, arguments)]


def decodelab(*arguments, cwd, statuses=(0,)):
    """Run a command as a user would, and return what it printed."""
    result = subprocess.run(command_line(arguments), cwd=cwd, env=environment(), capture_output=True, encoding="utf-8")
    assert result.returncode in statuses, result.stdout + result.stderr
    return result.stdout


def read_json(path):
    return json.loads(path.read_bytes())


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def pack(files, path):
    """Zip {name: bytes}. A loose notebook would be linted and run with the lessons, and git may change line ends."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def unpack(path, folder):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
    return folder
