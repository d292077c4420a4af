"""The `decodelab` command, also as `python -m decodelab` and `torchrun -m decodelab`."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path


def _holds_another_helpers(folder: str) -> bool:
    is_ours = Path(folder).resolve() == Path(__file__).resolve().parents[1]
    return not is_ours and PathFinder.find_spec("helpers", [folder]) is not None


def main() -> None:
    """Run a command with our library as `helpers`, the name that the course needs. No command runs a project's code."""
    sys.path.sort(key=_holds_another_helpers)  # Such folders move to the end, and the others keep their order.
    from helpers import cli

    cli.main()


if __name__ == "__main__":
    main()
