"""Starting JupyterLab."""

import os
import sys
from pathlib import Path

from helpers.course.lessons import START_PAGE


def open_lab(folder: Path, lab_options: list[str], page: str = f"/lab/tree/{START_PAGE}") -> None:
    """Run JupyterLab in `folder` until it is shut down. It reopens what was open, with `page` in front."""
    from jupyterlab.labapp import LabApp

    # So that kernels and terminals find this environment, though nobody has activated it.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    os.chdir(folder)
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []  # As in most containers.
    LabApp.launch_instance([f"--LabApp.default_url={page}", *as_root, *lab_options])
