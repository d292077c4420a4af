"""torch's switches for SDPA exist in a CPU build too, so these tests need no GPU."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from helpers.backends.hf import backend as hf_backend
from helpers.backends.sdpa import safe_sdpa
from tests.support import tiny_model

ALL = {"flash", "mem_efficient", "math", "cudnn"}


def enabled():
    return {name for name in ALL if getattr(torch.backends.cuda, f"{name}_sdp_enabled")()}


@pytest.mark.parametrize(("device", "expected"), [("cuda:1", ALL - {"cudnn"}), ("cpu", ALL), ("mps", ALL)])
def test_cudnn_is_off_only_on_cuda_and_comes_back_after_an_error(device, expected):
    with pytest.raises(KeyError), safe_sdpa(torch.device(device)):
        assert enabled() == expected
        raise KeyError
    assert enabled() == ALL


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ([SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION], {"math"}),
        ([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION], {"flash", "cudnn"}),
        ([SDPBackend.FLASH_ATTENTION], {"flash"}),
    ],
)
def test_a_backend_that_the_user_turned_off_stays_off(chosen, expected):
    with sdpa_kernel(chosen):
        before = enabled()
        with safe_sdpa("cuda"):
            assert enabled() == expected
        assert enabled() == before


def test_the_first_thread_to_leave_does_not_turn_cudnn_on_for_the_second():
    second_is_in, first_has_left = Event(), Event()

    def second():
        with safe_sdpa("cuda"):
            second_is_in.set()
            assert first_has_left.wait(30)
            return enabled()

    with ThreadPoolExecutor(1) as pool:
        with safe_sdpa("cuda"):
            seen = pool.submit(second)
            assert second_is_in.wait(30)
        first_has_left.set()
        assert seen.result() == ALL - {"cudnn"}
    assert enabled() == ALL


def test_the_transformers_backend_runs_its_model_without_cudnn(monkeypatch):
    monkeypatch.setattr(hf_backend, "safe_sdpa", lambda device: safe_sdpa("cuda"))
    model, seen = tiny_model(), []
    model.register_forward_hook(lambda *_: seen.append(enabled()))
    backend = hf_backend.TransformersBackend(model)
    backend.forward(backend.new_cache(), {0: [1, 2, 3]})
    assert seen == [ALL - {"cudnn"}]
