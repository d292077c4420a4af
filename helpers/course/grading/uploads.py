"""Who handed in which files, from a class's folder or an LMS's zip. A zip is read in place, never unpacked."""

import os
import re
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from nbgrader.utils import parse_utc

from helpers.course.grading.reading import MAX_NOTEBOOK_BYTES
from helpers.course.lessons import START_PAGE
from helpers.course.workspace import DEFAULT_FOLDER
from helpers.errors import UsageError

MAX_ZIP_BYTES, MAX_ZIP_ENTRIES = 2 * 2**30, 50_000
CANVAS = re.compile(r"(?P<name>.+?)_(?P<late>(?:LATE|late)_)?(?P<id>\d+)_(?P<serial>\d+)_(?P<file>.+)")
MOODLE = re.compile(r"(?P<name>.+?)_(?P<id>\d+)_assignsubmission_[a-z]+_?(?P<file>.*)")
TIMESTAMP, SECRET = "timestamp.txt", "submission_secret.txt"  # What nbgrader's exchange adds to a submission.


@dataclass(frozen=True)
class Upload:
    path: PurePosixPath
    """Within the folder or the zip."""
    open: Callable[[], IO[bytes]]
    modified: float
    student: str = ""
    filename: str = ""
    """As the student named it."""
    moodle_id: str = ""
    serial: int = 0
    """Canvas numbers its attachments as they come."""
    marked_late: bool = False
    stamped: float | None = None
    secret: str = ""

    def read(self) -> bytes:
        try:
            with self.open() as file:
                return file.read(MAX_NOTEBOOK_BYTES + 1)
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
            raise UsageError("The file is a link, or is locked or damaged; hand in the notebook itself.") from None

    @property
    def order(self) -> list[float]:
        """Greater for a later upload. The last resort is the number that a copy gets: `name (2)` or `name-2`."""
        copy = re.search(r"(?:\(|-|Copy)(\d{1,3})\)?\.\w+$", self.filename)
        return [self.serial, int(self.stamped or self.modified), int(copy[1]) if copy else 0]


@contextmanager
def opened(source: Path, lessons: Collection[str]) -> Iterator[tuple[set[str], list[Upload]]]:
    """Yield the students, including those whose folders are empty, and their files."""
    if source.is_dir():
        folders = [PurePosixPath(path.name) for path in source.iterdir() if path.is_dir()]
        yield _attributed(list(_in_folder(source)), folders, lessons)
        return
    with _safe_zip(source) as archive:
        entries = {_clean(info.filename): info for info in archive.infolist()}
        entries = {path: info for path, info in entries.items() if path.parts and not _is_junk(path)}
        skip = _wrappers([path for path, info in entries.items() if not info.is_dir()], lessons)
        inner = {PurePosixPath(*path.parts[skip:]): info for path, info in entries.items() if path.parts[skip:]}
        files = [Upload(p, partial(archive.open, i), _zip_time(i)) for p, i in inner.items() if not i.is_dir()]
        yield _attributed(files, [path for path, info in inner.items() if info.is_dir()], lessons)


def _in_folder(source: Path) -> Iterator[Upload]:
    for folder, folders, names in os.walk(source):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(folder, name) for name in names):
            yield Upload(
                PurePosixPath(path.relative_to(source).as_posix()), partial(_open, path), path.lstat().st_mtime
            )


def _open(path: Path) -> IO[bytes]:
    if path.is_symlink() or not path.is_file():  # It could point at the solutions, or at a classmate's work.
        raise OSError
    return path.open("rb")


def _safe_zip(source: Path) -> zipfile.ZipFile:
    try:
        try:
            archive = zipfile.ZipFile(source, metadata_encoding="utf-8")  # As macOS writes names, without saying so.
        except UnicodeDecodeError:
            archive = zipfile.ZipFile(source)
    except (OSError, zipfile.BadZipFile):
        problem = "is neither a folder nor a whole zip" if source.exists() else "does not exist"
        raise UsageError(f"{source} {problem}; pass the class's folder, or the zip from your LMS.") from None
    entries = archive.infolist()
    escaping = [e.filename for e in entries if PureWindowsPath(e.filename).anchor or ".." in _clean(e.filename).parts]
    if escaping:
        problem = f"has an entry that escapes its folder, {escaping[0]!r}; remove it, or download the zip again"
    elif len(entries) > MAX_ZIP_ENTRIES or sum(entry.file_size for entry in entries) > MAX_ZIP_BYTES:
        problem = f"unpacks to over {MAX_ZIP_BYTES // 2**30} GB or {MAX_ZIP_ENTRIES:,} files; grade it in parts"
    else:
        return archive
    archive.close()
    raise UsageError(f"{source} {problem}.")


def _clean(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


def _zip_time(info: zipfile.ZipInfo) -> float:
    try:
        return datetime(*info.date_time).timestamp()  # A zip keeps no time zone: this takes the machine's.
    except ValueError:
        return 0


def _is_junk(path: PurePosixPath) -> bool:
    known = ("__MACOSX", "Thumbs.db", "desktop.ini", START_PAGE)
    return any(part.startswith(".") or part in known for part in path.parts)


def _wrappers(files: list[PurePosixPath], lessons: Collection[str]) -> int:
    """How many folders enclose the whole class, as when someone zips the class's folder itself."""
    paths = [path.parts for path in files if ".ipynb" in path.name]
    depth = 0
    while len({parts[: depth + 1] for parts in paths}) == 1 and len(paths[0]) > depth + 1:
        inside = [parts[depth + 1 :] for parts in paths]
        own_work = any(parts[0] in (*lessons, DEFAULT_FOLDER.name) for parts in inside)
        if own_work or not all(len(parts) > 1 or _lms_match(parts[0]) for parts in inside):
            break
        depth += 1
    return depth


def _lms_match(name: str) -> re.Match[str] | None:
    return MOODLE.fullmatch(name) or CANVAS.fullmatch(name)


def _attributed(
    files: list[Upload], folders: list[PurePosixPath], lessons: Collection[str]
) -> tuple[set[str], list[Upload]]:
    by_path = {file.path: file for file in sorted(files, key=lambda file: file.path) if not _is_junk(file.path)}
    uploads = [
        _named(_stamped(file, by_path)) for file in by_path.values() if file.path.name not in (TIMESTAMP, SECRET)
    ]
    uploads = [upload for upload in uploads if upload.student]
    if stray := next((upload for upload in uploads if upload.student in lessons), None):
        raise UsageError(f"{stray.path} is in no student's folder; lay the class out as STUDENT/NOTEBOOK.ipynb.")

    namesakes = defaultdict(set)
    for upload in uploads:
        namesakes[upload.student].add(upload.moodle_id)
    uploads = [
        replace(one, student=f"{one.student}_{one.moodle_id}")
        if one.moodle_id and len(namesakes[one.student]) > 1
        else one
        for one in uploads
    ]
    used = {upload.path.parts[0] for upload in uploads}
    empty = {path.parts[0] for path in folders if not _is_junk(path)} - used
    absent = {_tidy(match["name"] if (match := MOODLE.fullmatch(name)) else name) for name in empty}
    return absent | {upload.student for upload in uploads}, uploads


def _named(file: Upload) -> Upload:
    top, name = file.path.parts[0], file.path.name
    if match := MOODLE.fullmatch(top):
        filename = match["file"] if top == name else name
        return replace(file, student=_tidy(match["name"]), filename=filename, moodle_id=match["id"])
    if len(file.path.parts) > 1:
        return replace(file, student=_tidy(top), filename=name)
    if match := CANVAS.fullmatch(name):
        student, late = _tidy(f"{match['name']}_{match['id']}"), bool(match["late"])
        return replace(file, student=student, filename=match["file"], serial=int(match["serial"]), marked_late=late)
    return replace(file, student=_tidy(file.path.stem) if file.path.suffix == ".ipynb" else "", filename=name)


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode()).strip()


def _stamped(file: Upload, files: dict[PurePosixPath, Upload]) -> Upload:
    with suppress(KeyError, ValueError, OverflowError):
        stamp = parse_utc(files[file.path.with_name(TIMESTAMP)].read().decode().strip())
        file = replace(file, stamped=stamp.replace(tzinfo=UTC).timestamp())
        file = replace(file, secret=files[file.path.with_name(SECRET)].read().decode()[:1000])
    return file
