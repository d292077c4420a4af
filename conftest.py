"""What pytest does for both tests/ and the notebooks in solutions/."""

import gc

import pytest


def pytest_collection_modifyitems(items):
    """Slow files go first, so that the workers end on quick ones, and at about the same time."""
    slow = {item.path for item in items if item.get_closest_marker("slow") or item.path.suffix == ".ipynb"}
    items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would look through all that torch and transformers have imported.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Stock nbgrader gives no points to a test cell that writes to stderr, and nbval would not mind."""
    result = yield
    if item.path.suffix == ".ipynb" and item.cell.metadata.get("nbgrader", {}).get("grade"):
        assert {output.get("name") for output in item.test_outputs} == {"stdout"}, item.test_outputs
    return result
