"""The pins resolve, from wheels alone, wherever course.py agrees to install. Only metadata is downloaded."""

import os
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

import course
from helpers.course.lessons import CHECKOUT

GLIBC = "_".join(map(str, course.OLDEST_GLIBC))
SYSTEMS = [f"x86_64-manylinux_{GLIBC}", f"aarch64-manylinux_{GLIBC}", "x86_64-pc-windows-msvc", "aarch64-apple-darwin"]
MINORS = range(course.OLDEST[1], course.NEWEST[1] + 1)
PYTHONS = [*(f"3.{minor}.0" for minor in MINORS), "3.11.5"]  # A pin changes at 3.11.5.
PINS = [Requirement(line) for line in (CHECKOUT / "constraints.txt").read_text().splitlines() if line[0] != "#"]


def uv(*arguments, macos=course.OLDEST_MACOS[0]):
    """What uv complains of, or "" if it succeeds."""
    command = [sys.executable, "-m", "uv", "pip", *map(str, arguments), "--quiet", "--only-binary=:all:"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": f"{macos}.0"}
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, encoding="utf-8")
    return done.stderr if done.returncode else ""


@pytest.fixture(scope="module")
def obstacle(tmp_path_factory):
    """One resolution lists every wheel for every system. Each system is then tried against that list, offline."""
    lock = tmp_path_factory.mktemp("pins") / "pylock.toml"
    everywhere = ["--universal", "--python-version", PYTHONS[0]]
    assert uv("compile", "pyproject.toml", "--extra=test", "-c", "constraints.txt", *everywhere, "-o", lock) == ""

    def dry_run(python, system, **options):
        target = ["--python-version", python, "--python-platform", system, "--target", lock.with_name("empty")]
        return uv("install", "--dry-run", "--offline", "--python", sys.executable, "-r", lock, *target, **options)

    return dry_run


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("python", PYTHONS)
def test_every_pin_has_a_wheel(obstacle, python, system):
    assert obstacle(python, system) == ""


@pytest.mark.slow
def test_the_systems_that_are_refused_do_lack_wheels(obstacle):
    for system in (
        "x86_64-apple-darwin",
        "aarch64-pc-windows-msvc",
        "x86_64-manylinux_2_17",
        "x86_64-unknown-linux-musl",
    ):
        assert "can't be installed" in obstacle("3.13.0", system), system
    assert "can't be installed" in obstacle("3.13.0", "aarch64-apple-darwin", macos=course.OLDEST_MACOS[0] - 1)


@pytest.mark.parametrize(
    ("system", "machine", "is_installed"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("linux", "ppc64le", False),
        ("darwin", "arm64", False),
        ("win32", "AMD64", False),
    ],
)
def test_triton_comes_wherever_it_has_wheels_and_colabs_version_will_do(system, machine, is_installed):
    """A CPU build of torch brings no Triton. `obstacle` resolves PyPI's CUDA builds, which pin it exactly."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    (triton,) = (one for one in map(Requirement, project["dependencies"]) if one.name == "triton")
    assert triton.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == is_installed
    colab = (CHECKOUT / "tests/colab/versions.txt").read_text().splitlines()
    assert next(line for line in colab if line.startswith("triton==")).removeprefix("triton==") in triton.specifier


def test_no_installed_pin_refuses_a_python_that_is_accepted():
    """uv ignores a `!=` or an upper bound in Requires-Python, and pip does not."""
    accepted = [f"3.{minor}.{patch}" for minor in MINORS for patch in range(20) if [3, minor, patch] != course.BROKEN]
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert list(SpecifierSet(project["requires-python"]).filter(accepted)) == accepted
    refusals, read = [], 0
    for pin in PINS:
        for package in metadata.distributions(name=pin.name):
            if package.version not in pin.specifier:
                continue
            read += 1
            allowed = SpecifierSet(package.metadata.get("Requires-Python", ""))
            for python in accepted:
                versions = {"python_full_version": python, "python_version": python.rpartition(".")[0]}
                if (pin.marker is None or pin.marker.evaluate(versions)) and python not in allowed:
                    refusals.append((pin.name, python))
    assert read and refusals == []


def test_the_limit_on_a_windows_path_leaves_room_for_the_deepest_folder():
    """The Windows wheels have the same deep folders as these: torch's licences."""
    files = [file for package in metadata.distributions(name="torch") for file in package.files or []]
    deepest = max(len(file.parent.as_posix().replace("+cpu", "")) for file in files)
    assert course.LONGEST_WINDOWS_ROOT + len("/.venv/Lib/site-packages/") + deepest <= 247
