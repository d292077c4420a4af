"""Completing an install on a hosted service such as Colab, where a lesson's first cell has run `pip --no-deps`.

A plain `pip install` would bring JupyterLab and a new IPython, and Colab's kernel can't start with those.
"""

import importlib
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers.course.notice import Notice

KEPT = (
    *("ipython", "ipykernel", "jupyter-client", "jupyter-core", "jupyter-server", "notebook"),
    *("pyzmq", "tornado", "traitlets", "psutil"),
    *("ipywidgets", "widgetsnbextension", "jupyterlab-widgets"),
    *("torch", "triton", "numpy"),
)
"""The service's kernel, widgets and torch. Whichever version of these is installed stays."""
UNUSED = ("jupyterlab", "jupyterlab-server", "notebook", "hatchling", "latex2mathml")
"""No lesson uses these: they serve `start`, `release` and `site`."""
PEFT_BESIDE_TORCHAO = "peft>=0.22"  # Earlier versions refuse to make any adapter if torchao is old, as Colab's is.


def install_what_is_lacking() -> None:
    """Install what the lessons need, around the packages in KEPT. After an ordinary install, do nothing."""
    ours = _requirements("decodelab")
    if all(_version(requirement.name) for requirement in ours):
        return
    before = _versions()
    # nbgrader asks for a new IPython and for JupyterLab, and scoring a notebook needs neither.
    _pip_install([requirement for requirement in ours if requirement.name == "nbgrader"], "--no-deps")
    wanted = ours + _requirements("nbgrader") + ([Requirement(PEFT_BESIDE_TORCHAO)] if "torchao" in before else [])
    settled = {"nbgrader", *UNUSED, *(name for name in KEPT if name in before)}
    _pip_install([requirement for requirement in wanted if canonicalize_name(requirement.name) not in settled])

    if old_torch := _lacking([requirement for requirement in ours if requirement.name == "torch"]):
        print(f"The course needs {old_torch[0]}, and this service has {before['torch']}. Choose a newer runtime.")
    replaced = [name for name, version in before.items() if _version(name) != version]
    if stale := [name for name in replaced if name.replace("-", "_") in sys.modules]:
        raise Notice(
            f"The course is installed, but this kernel had already imported an older {', '.join(stale)}.\n"
            "Restart the kernel (on Colab: Runtime, Restart session), and run this cell again."
        )
    print("The course is installed. You don't need to restart the kernel.")


def _pip_install(requirements: list[Requirement], *options: str) -> None:
    if not (lacking := _lacking(requirements)):
        return
    print(f"Installing {', '.join(sorted({requirement.name for requirement in lacking}))} ...", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder, "kept.txt")
        pins.write_text("".join(f"{name}=={_version(name)}\n" for name in KEPT if _version(name)), encoding="utf-8")
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--constraint", str(pins), *options]
        pip = subprocess.run([*command, *map(str, lacking)], capture_output=True, text=True, errors="replace")
    importlib.invalidate_caches()
    if pip.returncode:
        raise Notice(
            f"{pip.stdout}{pip.stderr}\nThe install failed, for the reason above. "
            "Check that this notebook is allowed to use the internet, and run this cell again."
        )


def _requirements(package: str) -> list[Requirement]:
    """What an installed package needs here, without its extras."""
    listed = map(Requirement, (_version(package) and metadata.requires(package)) or [])
    return [one for one in listed if one.marker is None or one.marker.evaluate({"extra": ""})]


def _lacking(requirements: list[Requirement]) -> list[Requirement]:
    def satisfied(requirement: Requirement) -> bool:
        version = _version(requirement.name)
        return version is not None and requirement.specifier.contains(version, prereleases=True)

    return [requirement for requirement in requirements if not satisfied(requirement)]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> dict[str, str | None]:
    names = {canonicalize_name(package.name) for package in metadata.distributions() if package.name}
    return {name: _version(name) for name in sorted(names)}
