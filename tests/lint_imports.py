"""import-linter's `lint-imports`, which has no `python -m` form and may not be on the PATH."""

from importlinter.cli import lint_imports_command

if __name__ == "__main__":
    lint_imports_command()
