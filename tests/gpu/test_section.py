"""That the benchmark's gpu section counts and judges rightly. No speed is asserted."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from typer.testing import CliRunner

from helpers import UsageError
from helpers.bench import report
from helpers.bench.gpu import contenders, decoding, race
from helpers.bench.gpu.contenders import DENSE, GPTQ, NF4, ON_TORCH_OPS, W8
from helpers.bench.gpu.workload import MODELS, Workload
from helpers.bench.random_models import RANDOM_MODELS
from helpers.bench.timing import Figure
from helpers.cli import app
from tests.gpu.benchmark import workload_on

CUDA = torch.device("cuda")
LLAMA = Workload(MODELS[0], RANDOM_MODELS[MODELS[0]], CUDA, torch.bfloat16)
TINY = replace(workload_on(torch.device("cpu")), context=80, steps=16, repeats=2)


@pytest.mark.parametrize(("gigabytes", "model"), [(85, MODELS[0]), (42, MODELS[0]), (24, MODELS[1]), (15.6, MODELS[1])])
def test_the_model_is_the_largest_that_fits(gigabytes, model, monkeypatch):
    card = SimpleNamespace(total_memory=gigabytes * 1e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr("helpers.bench.gpu.workload.pick_dtype", lambda *_: torch.float16)
    workload = Workload.fitting(CUDA)
    assert workload.model == model and ("does not fit" in workload.describe()) == (model != MODELS[0])
    card.total_memory = 4e9
    with pytest.raises(UsageError, match=r"has 4\.0 GB"):
        Workload.fitting(CUDA)


def judged(device_name, figures):
    results = {"machine": {"device": device_name}, "sections": {}}
    report.add_gpu_section(results, figures, LLAMA)
    return results["sections"]["gpu"], [(aim["found"], aim["verdict"]) for aim in results["gpu"]["aims"]]


def test_each_aim_gets_its_figure_and_a_fallback_gets_no_credit():
    one_row = LLAMA.title(1)
    figures = [
        Figure("read", "bandwidth", "GB/s", [2000]),
        Figure("copy", "bandwidth", "GB/s", [3000]),
        Figure("transformers", one_row, "tok/s", [50]),
        Figure(DENSE, one_row, "tok/s", [170], "transformers", 15e9, "TritonOps"),
        Figure(W8, one_row, "tok/s", [340], DENSE, 8e9, "TritonOps"),
        Figure(GPTQ, one_row, "tok/s", [510], DENSE, 4e9, "TorchOps"),
        Figure("cuBLAS", "out", "µs", [40]),
        Figure(NF4, "out", "µs", [10], "cuBLAS", 15e6),
    ]
    rows, aims = judged("NVIDIA H100", figures)
    assert aims == [
        ("85.0% of the bandwidth", "met"),
        ("3.40x transformers", "missed"),
        ("2.00x 16 bits", "met"),
        ("3.00x 16 bits", "FELL BACK to TorchOps"),
        ("", "not measured"),
        ("", "not measured"),
    ]
    assert rows[-1]["ratios"] == {"cuBLAS": 4} and rows[-1]["share_of_limit"] == pytest.approx(0.5)
    assert judged("Tesla T4", figures)[1][0][1] == "no verdict on this device"
    assert judged("NVIDIA H100", figures[2:])[1][0] == ("", "not measured")


@pytest.mark.slow
def test_the_command_runs_every_measurement_and_shows_a_fallback(monkeypatch):
    monkeypatch.setenv("DECODELAB_OPS", "torch")
    monkeypatch.setattr(Workload, "fitting", lambda device: replace(TINY, steps=1))
    options = ["--only", "gpu", "--device", "cpu", "--quick", "--repeats", "1"]
    result = CliRunner().invoke(app, ["bench", *options], env={"COLUMNS": "200"}, catch_exceptions=False)
    assert result.stdout.count("FELL BACK to TorchOps") == 6 and "profile of one step" in result.stdout


def test_the_timed_steps_only_decode_and_read_the_bytes_that_are_counted(monkeypatch):
    timed = []

    def seconds(decode, steps):
        engine = decode.__self__
        for _ in range(steps):
            timed.extend((request.num_uncached, len(request.tokens)) for request in engine.scheduler.running)
            decode(1)
        assert set(engine.backend.store.allocator.ref_counts.values()) == {1}
        pool = engine.backend.store.pool.blocks
        timed_bytes.append(engine.backend.bytes_read() + 3 * TINY.context * pool[:, :, :, 0, 0].nbytes)
        return 2

    timed_bytes = []
    monkeypatch.setattr(decoding, "seconds", seconds)
    [figure] = decoding.speed(ON_TORCH_OPS, 3, TINY)
    fed, lengths = zip(*timed, strict=True)
    assert fed == (1,) * 3 * 32 and sum(lengths) / len(lengths) == pytest.approx(TINY.context, abs=0.5)
    assert figure.samples == [3 * 16 / 2] * 2 and figure.ops == "TorchOps"
    assert 3 * figure.least_bytes == pytest.approx(timed_bytes[0])


def test_a_failed_step_is_raised_and_not_timed_as_a_smaller_batch(monkeypatch):
    backend = contenders.build(ON_TORCH_OPS, TINY)
    engine = decoding.SteadyEngine(backend, 3, TINY)
    monkeypatch.setattr(backend, "forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.decode(1)


def test_every_slower_path_is_named(monkeypatch):
    monkeypatch.setenv("DECODELAB_OPS", "torch")
    backend = contenders.build(DENSE, TINY)
    backend.store.pool.graphs[1, 1] = SimpleNamespace(graph=None)
    assert contenders.what_ran(GPTQ, backend) == "TorchOps with unpacked weights without a CUDA graph"


def test_torchs_4_bit_kernel_gets_the_shapes_and_types_that_it_asks_for():
    with FakeTensorMode():
        layer = race.Int4Pack(6144, 4096, torch.device("cpu"))
        assert layer.words.nbytes == 6144 * 4096 // 2
        assert layer(torch.empty(3, 4096, dtype=torch.bfloat16)).shape == (3, 6144)
