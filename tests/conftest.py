import os

import pytest
import torch


def only_gpu(config):
    """`pytest -m gpu` has to run where there is nothing but pytest, torch, transformers and peft."""
    return config.option.markexpr == "gpu"


def has_gpu(config):
    return torch.cuda.is_available() and not config.option.rehearse


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="Run the gpu tests that take `device` on the CPU.")


def pytest_configure(config):
    if not has_gpu(config):
        os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when a kernel is defined.
    if not only_gpu(config):
        from hypothesis import HealthCheck, settings

        quick = {"max_examples": 25, "deadline": None, "suppress_health_check": list(HealthCheck)}
        settings.register_profile("seeded", derandomize=True, database=None, **quick)
        settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    files = collection_path.rglob("*.py") if collection_path.is_dir() else [collection_path]
    if only_gpu(config) and not any(b"mark.gpu" in file.read_bytes() for file in files):
        return True
    return None


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu") or has_gpu(item.config):
        return
    if not item.config.option.rehearse:
        pytest.skip("needs a CUDA device")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "device" not in item.fixturenames or parameters.get("device") == "cuda":
        pytest.skip("needs CUDA itself, and so can't be rehearsed")


@pytest.fixture
def device(request, monkeypatch):
    """The GPU, or else the CPU. In a rehearsal the fast decoder takes Triton's ops there, as it does on a GPU."""
    if not request.config.option.rehearse:
        yield torch.device("cuda" if has_gpu(request.config) else "cpu")
        return
    from tests.kernels.interpreter import patching_once

    monkeypatch.setenv("DECODELAB_OPS", "triton")
    with patching_once():
        yield torch.device("cpu")
