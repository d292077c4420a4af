"""Sets the course up in .venv on first use, then runs it.

    python course.py            open the lessons in JupyterLab
    python course.py ARGS       run `decodelab ARGS`
    python course.py test       run the tests (`test --quick` for the quick subset)

This file uses the standard library only. It runs on Python 2.7 too, so that any Python can say what to install.
That is why its types are in comments, and why it uses no f-strings and no pathlib.
"""

import hashlib
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

ROOT = os.path.dirname(os.path.realpath(__file__))
VENV = os.path.join(ROOT, ".venv")
SCRIPTS = "Scripts" if os.name == "nt" else "bin"
PYTHON = os.path.join(VENV, SCRIPTS, "python.exe" if os.name == "nt" else "python")
STAMP = os.path.join(VENV, "installed")
RECIPE = ("pyproject.toml", "constraints.txt")

# These limits are those of the wheels in constraints.txt. tests/installing/test_pins.py holds them to that.
OLDEST, NEWEST = [3, 11], [3, 15]
BROKEN = [3, 14, 1]  # A bug in its dataclasses stops networkx, which torch needs, from being imported.
OLDEST_MACOS, OLDEST_GLIBC = [14], [2, 28]
# Windows refuses to make a folder whose path has over 247 characters, and torch's deepest adds 181 to ROOT.
LONGEST_WINDOWS_ROOT = 66
COLAB = "Take the lessons on Colab instead: upload one from notebooks/, and follow the note at its top."


def say(message):
    # type: (str) -> None
    sys.stderr.write(message + "\n")


def output_of(*command):
    # type: (*str) -> str
    """What a command prints, or "" if it fails."""
    try:
        with open(os.devnull, "w") as nowhere:
            return subprocess.check_output(command, stderr=nowhere).decode("utf-8", "replace").strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def numbers(version):
    # type: (str) -> list[int]
    return [int(number) for number in re.findall(r"\d+", version)]


def dotted(version):
    # type: (list[int]) -> str
    return ".".join(map(str, version))


def can_import(module):
    # type: (str) -> bool
    try:
        __import__(module)
    except ImportError:
        return False
    return True


def describe():
    # type: () -> dict[str, Any]
    """The facts about the running Python that decide whether the pinned wheels suit it."""
    system = {"win32": "Windows", "darwin": "macOS", "linux": "Linux", "linux2": "Linux"}.get(sys.platform)
    machine, release = platform.machine().lower(), ""
    if system == "Windows":  # An x64 Python on an Arm machine takes x64 wheels, so ask what Python was built for.
        machine = sysconfig.get_platform().rpartition("-")[2]
    elif system == "macOS":
        release = platform.mac_ver()[0]
        if output_of("/usr/sbin/sysctl", "-n", "sysctl.proc_translated") == "1":
            machine = "rosetta"
    elif system == "Linux":
        release = output_of("getconf", "GNU_LIBC_VERSION") or platform.libc_ver()[1]
    return {
        "version": list(sys.version_info[:3]),
        "standard": platform.python_implementation() == "CPython" and not sysconfig.get_config_var("Py_GIL_DISABLED"),
        "bits": 64 if sys.maxsize > 2**32 else 32,
        "system": system or sys.platform,
        "machine": machine,
        "release": numbers(release),  # Of macOS, or of Linux's glibc.
        "ensurepip": can_import("ensurepip"),
        "pip": can_import("pip"),
        "packages": sysconfig.get_path("purelib"),
    }


def describe_venv():
    # type: () -> dict[str, Any] | None
    """The same facts about the Python in .venv, or None if that Python doesn't run."""
    program = "import json, runpy, sys; print(json.dumps(runpy.run_path(sys.argv[1])['describe']()))"
    printed = output_of(PYTHON, "-I", "-c", program, os.path.realpath(__file__))
    return json.loads(printed.splitlines()[-1]) if printed else None


def system_problem(facts):
    # type: (dict[str, Any]) -> str
    """Why no Python will do on this machine, and what to do. It is "" if one will."""
    system, machine, release = facts["system"], facts["machine"], facts["release"]
    if system == "macOS" and machine == "x86_64":
        return "The course needs a recent PyTorch, which is not built for Macs with Intel processors.\n" + COLAB
    if system == "macOS" and release < OLDEST_MACOS and release[:2] != [10, 16]:  # An old Python's name for any later.
        problem = "PyTorch and bitsandbytes need macOS {} or later, and this is macOS {}.\n"
        return problem.format(dotted(OLDEST_MACOS), dotted(release)) + "Update macOS, and run this command again."
    if system not in ("Windows", "macOS", "Linux") or (system == "Linux" and machine not in ("x86_64", "aarch64")):
        return "PyTorch is not built for {} on {}.\n".format(system, machine) + COLAB
    if system == "Linux" and release < OLDEST_GLIBC:
        found = "glibc " + dotted(release) if release else "no glibc"
        problem = "PyTorch needs a Linux with glibc {} or later, such as Ubuntu 20.04, and this one has {}.\n"
        return problem.format(dotted(OLDEST_GLIBC), found) + COLAB
    return ""


def python_problem(facts):
    # type: (dict[str, Any]) -> str
    """What is wrong with a Python. It is "" if nothing is."""
    version = facts["version"]
    if not OLDEST <= version[:2] <= NEWEST:
        return "is {}, and the course needs {} to {}".format(dotted(version), dotted(OLDEST), dotted(NEWEST))
    if version == BROKEN:
        return "is {}, which has a bug that breaks a package that PyTorch needs".format(dotted(version))
    if not facts["standard"]:
        return "is free-threaded or is not CPython, and the course's packages need the standard build"
    if facts["bits"] != 64:
        return "is a 32-bit build, and PyTorch needs a 64-bit one"
    if facts["machine"] == "rosetta":
        return "is built for Intel Macs, and PyTorch needs a Python for Apple silicon"
    if facts["system"] == "Windows" and facts["machine"] != "amd64":
        return "is built for Arm, and the course's PyTorch needs the x64 build, which Windows 11 on Arm can run"
    return ""


def how_to_get_python(system):
    # type: (str) -> str
    if system == "Windows":
        return "Get Python 3.13's 64-bit installer (not ARM64) from python.org. Then run: py -V:3.13 course.py"
    source = "from python.org" if system == "macOS" else "with your package manager, conda or uv"
    return "Install Python 3.13 {}. Then run: python3.13 course.py".format(source)


def refusal(facts):
    # type: (dict[str, Any]) -> str
    """Why a Python can't make the course's .venv, and what to do. It is "" if that Python can."""
    if system_problem(facts):
        return system_problem(facts)
    if python_problem(facts):
        return "This Python {}.\n{}".format(python_problem(facts), how_to_get_python(facts["system"]))
    if not facts["ensurepip"]:
        return (
            "This Python can't make a virtual environment, because it has no ensurepip module.\n"
            "On Debian or Ubuntu, run `sudo apt install python{}-venv`, and then run this command again."
        ).format(dotted(facts["version"][:2]))
    return ""


def allows_long_paths():
    # type: () -> bool
    if sys.platform != "win32":
        return True
    key = r"HKLM\SYSTEM\CurrentControlSet\Control\FileSystem"
    return output_of("reg", "query", key, "/v", "LongPathsEnabled").endswith("0x1")


def path_problem(root, facts):
    # type: (str, dict[str, Any]) -> str
    """Why the course can't be installed in a folder, and what to do. It is "" if the course can."""
    windows = facts["system"] == "Windows"
    move = "\nMove the folder to a path such as {}, and run this command there."
    move = move.format(r"C:\decodelab" if windows else "~/decodelab")
    separator = ";" if windows else ":"
    if separator in root:
        return "Python can't make a virtual environment in {}, because of the '{}'.".format(root, separator) + move
    if windows and len(root) > LONGEST_WINDOWS_ROOT and not allows_long_paths():
        problem = "The path {} has {} characters. Over {}, Windows refuses some of PyTorch's files."
        return problem.format(root, len(root), LONGEST_WINDOWS_ROOT) + move
    # The install writes this path to a .pth file in UTF-8, and these Pythons read that file in the local code page.
    if windows and facts["version"] < [3, 13] and any(ord(character) > 127 for character in root):
        problem = "The path {} has a character outside ASCII, which Python before 3.13 misreads on Windows."
        return problem.format(root) + move
    if not os.access(root, os.W_OK):
        return "The course installs into its own folder, and you can't write to {}.".format(root) + move
    return ""


def read(*path):
    # type: (*str) -> bytes
    """A file's contents, or none if there is no such file."""
    if not os.path.isfile(os.path.join(*path)):
        return b""
    with open(os.path.join(*path), "rb") as file:
        return file.read()


def records(facts, pattern):
    # type: (dict[str, Any], str) -> list[str]
    """The .dist-info folders in .venv whose names match."""
    folder = facts["packages"]
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [os.path.join(folder, name) for name in names if re.match(pattern + r"\.dist-info$", name)]


def was_moved(facts):
    # type: (dict[str, Any]) -> bool
    """Whether .venv was installed for a course in another folder. Its scripts name their Python by its full path."""
    if sys.version_info[0] < 3:
        from urllib import url2pathname  # type: ignore[attr-defined]
    else:
        from urllib.request import url2pathname

    for record in records(facts, "decodelab-.*"):
        source = json.loads(read(record, "direct_url.json").decode("utf-8") or "{}")
        if source.get("dir_info", {}).get("editable"):
            folder = url2pathname(re.sub("^file:(//(?=/))?", "", str(source["url"])))
            return os.path.normcase(os.path.realpath(folder)) != os.path.normcase(ROOT)
    return False


def venv_problem(facts):
    # type: (dict[str, Any] | None) -> str
    """Why .venv can't work. It is "" if it can, whoever made it."""
    if facts is None:
        return "its Python is gone, or does not start"
    if system_problem(facts):
        return "its Python does not suit this machine"
    if python_problem(facts):
        return "its Python " + python_problem(facts)
    made_by = re.search(r"^version\w* = (\d+\.\d+)", read(VENV, "pyvenv.cfg").decode("utf-8", "replace"), re.MULTILINE)
    if made_by and numbers(made_by.group(1)) != facts["version"][:2]:
        return "Python {} made it, and has been replaced by {}".format(made_by.group(1), dotted(facts["version"]))
    if not (facts["pip"] or facts["ensurepip"]):
        return "it has no pip"
    if not os.path.islink(VENV) and was_moved(facts):
        return "the course's folder was moved or copied"
    return ""


def delete_venv(problem):
    # type: (str) -> None
    by_hand = "{} can't be used: {}.\nMove it away or delete it, and run this command again.".format(VENV, problem)
    # A link's target, or a folder that `venv` did not make, may hold someone's work.
    if os.path.realpath(VENV) != VENV or not os.path.isfile(os.path.join(VENV, "pyvenv.cfg")):
        sys.exit(by_hand)
    say("{} can't be used: {}. It will be made again. Your lessons are not in it.".format(VENV, problem))
    # In this order, a deletion that is cut short leaves a venv with no Python, which the next run deletes.
    try:
        for name in sorted(os.listdir(VENV), key=lambda name: (name != SCRIPTS, name == "pyvenv.cfg")):
            path = os.path.join(VENV, name)
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.remove(path)
    except OSError as error:
        sys.exit("{}\nClose any program that is using the course. {}".format(error, by_hand))


def holds_files(path):
    # type: (str) -> bool
    return any(files for _, _, files in os.walk(path)) if os.path.isdir(path) else os.path.lexists(path)


def run_step(*command):
    # type: (*str) -> None
    if subprocess.call(command, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The install failed, for the reason above. Put that right and run the same command: it will go on.")


def stop_if(problem):
    # type: (str) -> None
    if problem:
        sys.exit(problem)


def working_venv():
    # type: () -> dict[str, Any]
    """Keep .venv if it can work, or else make it with the running Python. Return the facts about its Python."""
    facts = describe_venv()
    problem = venv_problem(facts)
    if facts and not problem:
        return facts
    own = describe()
    stop_if(refusal(own) or path_problem(ROOT, own))
    if holds_files(VENV):
        delete_venv(problem)
    # If the running Python is the one in .venv, it has just been deleted, and the Python behind it has not.
    run_step(getattr(sys, "_base_executable", sys.executable), "-m", "venv", "--without-pip", VENV)
    facts = describe_venv()
    if facts is None:
        sys.exit("The new {} does not run.\n{}".format(PYTHON, how_to_get_python(own["system"])))
    return facts


def digest(target):
    # type: (str) -> bytes
    recipe = b"".join(read(ROOT, name) for name in RECIPE) + json.dumps([ROOT, target]).encode()
    return hashlib.sha256(recipe).hexdigest().encode()


def install(facts, testing):
    # type: (dict[str, Any], bool) -> None
    """The stamp is written last, so an install that was cut short, or that a `git pull` has outdated, runs again."""
    target = ".[test]" if testing else "."
    if read(STAMP) in (digest(target), digest(".[test]")):
        return
    stop_if(path_problem(ROOT, facts))
    what = "the course and its test tools" if testing else "the course"
    say("Installing {} into {}. This happens once, and takes a few minutes.".format(what, VENV))
    if facts["system"] == "Linux" and not records(facts, "torch-.*"):
        say("On Linux, pip's default PyTorch includes CUDA, so the download takes several GB.")
    for record in records(facts, ".*"):
        if not os.path.exists(os.path.join(record, "INSTALLER")):  # Half unpacked, and pip would take it for installed.
            shutil.rmtree(record)
    if facts["ensurepip"] and not records(facts, "pip-.*"):
        run_step(PYTHON, "-m", "ensurepip", "--default-pip")
    run_step(PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "-c", "constraints.txt", "-e", target)
    with open(STAMP, "wb") as stamp:
        stamp.write(digest(target))


def wait_for(command):
    # type: (list[str]) -> int
    """Run a command, and leave Ctrl-C to it. Otherwise subprocess would kill a server that is finishing its replies."""
    signal.signal(signal.SIGINT, lambda number, frame: None)
    return subprocess.call(command)


def main():
    # type: () -> None
    arguments = sys.argv[1:] or ["start"]
    testing = arguments[0] == "test"
    if not all(read(ROOT, name) for name in RECIPE):  # As when Windows runs one file from inside a zip.
        sys.exit("course.py needs the rest of the course beside it. Unpack the whole folder, and run it there.")
    if testing and not os.path.isdir(os.path.join(ROOT, "tests")):
        sys.exit("This handout has no tests. To score your notebooks, run: python course.py check my-course")
    try:
        install(working_venv(), testing)
    except KeyboardInterrupt:
        sys.exit("\nThe install was interrupted. Run the same command, and it will go on.")

    if testing:
        os.chdir(ROOT)
        command = [PYTHON, "-m", "tests"] + arguments[1:]
    else:
        command = [PYTHON, "-P", "-m", "helpers"] + arguments
    if os.name == "nt":  # Where exec would hand the prompt back while the course still runs.
        sys.exit(wait_for(command))
    os.execv(PYTHON, command)


if __name__ == "__main__":
    main()
