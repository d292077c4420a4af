"""The `helpers` library under a second name, for a project that has a helpers.py of its own.

If the name `helpers` leads to our library, each `decodelab` module is the `helpers` module itself. If the name leads
to the project's file, that file is left alone, and our library's files are loaded under the name `decodelab`.
"""

import ast
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from helpers.aot.exporting import export as export
    from helpers.chat import Chat as Chat
    from helpers.completion import Completion as Completion
    from helpers.doctor.checkpoint import diagnose as diagnose
    from helpers.errors import UsageError as UsageError
    from helpers.language_model import LanguageModel as LanguageModel
    from helpers.loader import load as load
    from helpers.quant.merging import merge_adapter as merge_adapter
    from helpers.quant.models import load_gptq as load_gptq
    from helpers.quant.quantizing import quantize_gptq as quantize_gptq

_HERE = Path(__file__).resolve().parent
_LIBRARY_INIT = _HERE.with_name("helpers") / "__init__.py"


class _AliasLoader(SourceFileLoader):
    """Makes decodelab.x the very module helpers.x. An import returns whatever its loader leaves in sys.modules."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = import_module(self.name.replace("decodelab", "helpers", 1))


class _RenamingLoader(SourceFileLoader):
    """Runs one of the library's files with `decodelab` in place of `helpers` in its import statements."""

    def get_code(self, fullname: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path))  # Never from __pycache__, whose code imports `helpers`.
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module and node.module.partition(".")[0] == "helpers":
                node.module = node.module.replace("helpers", "decodelab", 1)
            elif isinstance(node, ast.alias) and node.name == "helpers":
                node.name, node.asname = "decodelab", node.asname or "helpers"
        return compile(tree, self.path, "exec")


class _Finder:
    """Finds decodelab's submodules among the library's files, and has `loader` load them."""

    def __init__(self, loader: type[SourceFileLoader]) -> None:
        self._loader = loader

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("decodelab."):
            return None
        if name == "decodelab.__main__":  # The one submodule that is in this folder.
            return PathFinder.find_spec(name, [str(_HERE)])
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = self._loader(name, spec.origin)
        return spec


def _helpers_is_ours() -> bool:
    if "helpers" in sys.modules:
        file = getattr(sys.modules["helpers"], "__file__", None)
    else:
        file = getattr(find_spec("helpers"), "origin", None)  # This runs none of the project's code.
    return file is not None and Path(file).resolve() == _LIBRARY_INIT.resolve()


def _replace_with_library() -> None:
    """Put the library in this module's place in sys.modules."""
    loader_class = _AliasLoader if _helpers_is_ours() else _RenamingLoader
    sys.meta_path.insert(0, _Finder(loader_class))
    loader = loader_class("decodelab", str(_LIBRARY_INIT))
    spec = spec_from_file_location("decodelab", _LIBRARY_INIT, loader=loader)
    assert spec is not None
    sys.modules["decodelab"] = library = module_from_spec(spec)
    loader.exec_module(library)


_replace_with_library()
