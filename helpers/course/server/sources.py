"""The learner's folder, with the library's source at `helpers/` for the lessons' links to open.

A lesson links to `../../helpers/chat.py`, which is a true path in the repository. JupyterLab stops `..` at its root,
and so asks for `helpers/chat.py`. That file is served from the installed package: a copy in the learner's folder would
go stale, and Python would import the copy in place of the library.
"""

from pathlib import Path, PurePosixPath
from typing import Any

from jupyter_server.services.contents.filemanager import AsyncFileContentsManager
from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager
from tornado.web import HTTPError

import helpers

PACKAGE = Path(helpers.__file__).parent


class WithSources(AsyncLargeFileManager):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._library = AsyncFileContentsManager(root_dir=str(PACKAGE.parent), preferred_dir="")

    def get_extra_handlers(self) -> list[Any]:
        """A link that is opened in a new tab asks for its file under `/files`."""
        sources = (rf"/files/{PACKAGE.name}/(.*)", self.files_handler_class, {"path": str(PACKAGE)})
        usual = super().get_extra_handlers()
        return [sources, *usual] if self._is_source(PACKAGE.name) else usual

    def _is_source(self, path: str) -> bool:
        """A file of the learner's own at the same path comes first."""
        parts = PurePosixPath(path.strip("/")).parts
        if parts[:1] != (PACKAGE.name,) or Path(self.root_dir, *parts).exists():
            return False
        source = PACKAGE.parent.joinpath(*parts).resolve()
        return source.is_relative_to(PACKAGE.resolve()) and source.exists()

    async def get(
        self, path: str, content: bool = True, type: Any = None, format: Any = None, require_hash: bool = False
    ) -> dict[str, Any]:
        if not self._is_source(path):
            return await super().get(path, content, type, format, require_hash)
        return await self._library.get(path, content, type, format, require_hash) | {"writable": False}

    async def save(self, model: dict[str, Any], path: str = "") -> dict[str, Any]:
        if self._is_source(path) or self._is_source(path.rpartition("/")[0]):
            raise HTTPError(403, "The course's own source is read-only. Save your copy outside `helpers/`.")
        return await super().save(model, path)

    async def list_checkpoints(self, path: str) -> list[dict[str, Any]]:
        return [] if self._is_source(path) else await super().list_checkpoints(path)
