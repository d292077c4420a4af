import pytest

from tests.serve.support import served
from tests.support import tiny_fast_lm


@pytest.fixture(scope="module")
def lm():
    return tiny_fast_lm()


@pytest.fixture(scope="module")
def server(lm):
    with served(lm) as clients:
        yield clients
