import pytest
from sqlalchemy import Engine, event

from tests.grading import toy
from tests.grading.term import Term, toy_course


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    return toy.make_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with toy_course(tmp_path_factory.mktemp("home")) as folder:
        yield folder


def skip_flushing(connection, _):
    """nbgrader commits once for each cell, and SQLite would wait for the disk each time."""
    connection.execute("PRAGMA synchronous = OFF")


@pytest.fixture
def term(home, tmp_path):
    event.listen(Engine, "connect", skip_flushing)
    yield Term(home, tmp_path)
    event.remove(Engine, "connect", skip_flushing)
