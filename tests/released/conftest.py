import pytest
import torch

from tests.released.support import RELEASES, unpack


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, a tiny model's threads spend far longer waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def model(release, tmp_path):
    return unpack(release / "model.zip", tmp_path / "model")
