from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("triton") else ["*.py"]


@pytest.fixture
def kernels(device, monkeypatch):
    """The device on which models get Triton's ops: the GPU, or else the CPU, in the interpreter."""
    from tests.kernels.interpreter import patching_once

    monkeypatch.setenv("DECODELAB_OPS", "triton")
    with patching_once():
        yield device
