"""Starting JupyterLab."""

import os
import sys
from pathlib import Path
from typing import Any

from helpers.course import server
from helpers.course.lessons import START_PAGE

FORMGRADER = "/formgrader"
NOT_FOR_LEARNERS = [
    # All of nbgrader but the Validate button. These plugins need an exchange or a gradebook, which learners lack.
    "@jupyter/nbgrader:menu",
    "@jupyter/nbgrader:assignment-list",
    "@jupyter/nbgrader:course-list",
    "@jupyter/nbgrader:create-assignment",
    "@jupyter/nbgrader:formgrader",
    "@jupyterlab/apputils-extension:announcements",  # Its question about Jupyter's news covers a check's message.
]
SERVER_EXTENSIONS = {
    "helpers.course.validating": True,  # It answers the Validate button in nbgrader's place.
    "nbgrader.server_extensions.validate_assignment": False,
    "nbgrader.server_extensions.assignment_list": False,
    "nbgrader.server_extensions.course_list": False,
    "nbgrader.server_extensions.formgrader": False,
}


def open_lab(folder: Path, lab_options: list[str], page: str = f"/lab/tree/{START_PAGE}") -> None:
    """Run JupyterLab in `folder` until it is shut down. It reopens what was open, with `page` in front."""
    from jupyterlab.labapp import LabApp

    # So that kernels and terminals find this environment, though nobody has activated it.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    os.chdir(folder)
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []  # As in most containers.
    options = [f"--LabApp.default_url={page}", *as_root, *lab_options]
    if page == FORMGRADER:
        LabApp.launch_instance(options)
        return
    app = LabApp.initialize_server([*_learners_options(), *options])
    app.web_app.settings["page_config_hook"] = _hide_plugins
    app.start()


def _learners_options() -> list[str]:
    settings: dict[str, Any] = {
        "ServerApp.contents_manager_class": "helpers.course.server.sources.WithSources",
        "ServerApp.kernel_spec_manager_class": "helpers.course.server.kernels.GuidedKernels",
        "ServerApp.tornado_settings": {"static_custom_path": [str(Path(server.__file__).parent)]},
        "ServerApp.jpserver_extensions": SERVER_EXTENSIONS,
        "LabApp.custom_css": True,
    }
    if os.name != "nt" and not sys.stdout.isatty():  # Jupyter would start a login shell, which may reset the PATH.
        settings["ServerApp.terminado_settings"] = {"shell_command": [os.environ.get("SHELL") or "sh"]}
    return [f"--{name}={value}" for name, value in settings.items()]


def _hide_plugins(handler: object, page_config: dict[str, Any]) -> dict[str, Any]:
    return page_config | {"disabledExtensions": [*page_config.get("disabledExtensions", []), *NOT_FOR_LEARNERS]}
