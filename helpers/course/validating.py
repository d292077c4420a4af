"""A Jupyter server extension that answers nbgrader's Validate button with the marks of `decodelab check`.

nbgrader's own validator crashes on a duplicated or split cell, whose metadata JupyterLab copies. It also leaves out
the hidden inputs, so it can pass a notebook that loses points.
"""

import asyncio
from pathlib import Path
from typing import Any

from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join
from markupsafe import escape
from nbgrader.server_extensions.validate_assignment.handlers import NbGraderVersionHandler, ValidateAssignmentHandler
from tornado import web

from helpers.course.grading.homework import check_apart
from helpers.course.grading.messages import wrapped
from helpers.course.lessons import START_PAGE
from helpers.errors import UsageError

COLUMNS = 90  # The dialog wraps nothing itself. This many fit in a window of 1,024 pixels.


def validate(path: Path) -> dict[str, Any]:
    """The reply that the button's dialog shows. The dialog takes "source" as text, and "error" as HTML."""
    if path.name == START_PAGE:
        return {"success": False, "value": "This is the start page. Run its cell, or press Validate in a lesson."}
    try:
        (marks,) = check_apart([path]).values()
    except UsageError as error:
        return {"success": False, "value": str(error)}
    failed = [mark for mark in marks if mark.status != "passed"]
    cells = [{"source": f"check({mark.exercise})", "error": _shown(mark.message)} for mark in failed]
    return {"success": True, "value": {"failed": cells} if cells else {}}


def _shown(message: str) -> str:
    return str(escape(wrapped(message, COLUMNS)))


class ValidateHandler(ValidateAssignmentHandler):
    @web.authenticated
    async def post(self) -> None:
        notebook = Path(self.get_argument("path"))
        if notebook.anchor or ".." in notebook.parts:
            raise web.HTTPError(403, "The notebook is outside the working folder.")
        root = Path(self.settings["server_root_dir"]).expanduser()
        self.finish(await asyncio.to_thread(validate, root / notebook))


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: ServerApp) -> None:
    handlers = {"assignments/validate": ValidateHandler, "nbgrader_version": NbGraderVersionHandler}
    server.web_app.add_handlers(".*$", [(url_path_join(server.base_url, path), one) for path, one in handlers.items()])
