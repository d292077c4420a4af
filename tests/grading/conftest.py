import pytest

from tests.grading import toy
from tests.grading.term import Term, toy_course


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    return toy.make_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with toy_course(tmp_path_factory.mktemp("home")) as folder:
        yield folder


@pytest.fixture
def term(home, tmp_path):
    return Term(home, tmp_path)
