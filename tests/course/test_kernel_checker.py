"""`check_kernel` on a small kernel: what it says of each kind of fault, and that no fault harms the process."""

import io
from contextlib import redirect_stdout, suppress
from unittest import mock

import pytest
import torch

from helpers.course.checking import Mistakes
from helpers.course.checking.checker import CheckFailed
from helpers.course.kernels import KernelExercise, interpreted, kernel_checker, tl, triton
from tests.course.kernel_cells import defined, in_learners_process, needs_triton

SOURCE = """\
@triton.jit
def centre_kernel(x_ptr, out_ptr, width, TILE: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, TILE)
    inside = columns < width
    x = tl.load(x_ptr + row * width + columns, mask=inside, other=0.0)
    mean = tl.sum(x, axis=0) / width
    tl.store(out_ptr + row * width + columns, x - mean, mask=inside)
"""
MEAN = "mean = tl.sum(x, axis=0) / width"
mistakes = Mistakes()


@mistakes("sum for mean")
def _sum_for_mean(x):
    """You subtracted the sum."""
    return x - x.sum(1, keepdim=True)


def launch(kernel, x):
    out = torch.empty_like(x)
    kernel[(len(x),)](x, out, x.shape[1], TILE=triton.next_power_of_2(x.shape[1]), num_warps=4)
    return out


CENTRE = KernelExercise(
    kernel="centre_kernel",
    reference=lambda x: x - x.mean(1, keepdim=True),
    examples=[(torch.tensor([[1.0, 2, 6], [0, 4, 5]]),)],
    draw=lambda rng: (torch.arange(15.0).view(3, 5) * rng.random(),),
    draws=4,
    mistakes=mistakes,
    launch=launch,
    outputs=["out_ptr"],
    timed=lambda: (torch.ones(2, 4096),),
)


def toy_checker():
    with mock.patch("helpers.course.kernels.checker.import_module", return_value=mock.Mock(KERNELS=[CENTRE])):
        return kernel_checker("90_toy")


def verdict_on(edits):
    return str(toy_checker().verdict(defined("centre_kernel", SOURCE, edits)))


FAULTS = [
    ({" / width": ""}, "Mistake: sum for mean."),
    (
        {", mask=inside, other=0.0": ""},
        "line 6:",
        "Mistake: read out of bounds.",
        "Program 1 read element 6 of `x_ptr`",
    ),
    ({"x - mean, mask=inside": "x - mean"}, "line 8:", "Mistake: write out of bounds."),
    ({"x_ptr + row": "x_ptr - 1 + row"}, "read element -1 of `x_ptr`"),
    ({"out_ptr + row": "out_ptr + 2**30 + row"}, "Mistake: write out of bounds."),
    ({", other=0.0": ""}, "Mistake: masked load without other."),
    ({"out_ptr + row * width": "out_ptr"}, "No program wrote 3 of the 6 elements of `out_ptr`, first element 3"),
    ({"tl.store(out_ptr + row * width + columns, x - mean, mask=inside)": "x -= mean"}, "No program wrote to"),
    ({"x - mean, mask=inside)": "x - mean, mask=inside)\n    return x"}, "Mistake: value returned."),
    ({"tl.store(out_ptr": "tl.store(x_ptr"}, "Mistake: input overwritten."),
    ({"tl.store": "tl.atomic_add"}, "Mistake: atomic operation."),
    ({MEAN: "square = tl.zeros([16, 16], tl.bfloat16); tl.dot(square, square)"}, "Mistake: bfloat16 in tl.dot."),
    ({"(0, TILE)": "(0, 3)"}, "line 4:", "power of 2. Use"),
    ({"(0, TILE)": "(TILE)"}, "needs its start too"),
    ({"(0, TILE)": "(0, width)"}, "known when the kernel is compiled"),
    ({"x - mean": "x - tl.zeros([8], tl.float32)"}, "a tile of fp32, of shape [4]", "don't fit together"),
    ({MEAN: "mean = x[0]"}, "can't pick elements"),
    ({MEAN: "x[0] = 1"}, "can't pick elements"),
    ({MEAN: "mean = tl.load(x)"}, "take pointers first"),
    ({MEAN: "mean = x_ptr * 2.0"}, "A pointer is an address"),
    ({MEAN: "mean = x ** 2"}, "no `**`"),
    ({MEAN: "mean = x @ x"}, "no `@`"),
    ({MEAN: "mean = x.mean()"}, "Triton has no `mean`"),
    ({MEAN: "mean = torch.mean(x)"}, "Only Triton's own"),
    ({"tl.arange(0, TILE)": "torch.arange(TILE)"}, "calls `torch.arange`"),
    ({"@triton.jit": "import math\n@triton.jit", "x - mean": "x - math.sqrt(mean)"}, "calls `math.sqrt`"),
    ({"tl.load(x_ptr + row": "x_ptr.load(row"}, "a tile of bool", "add the offsets to the pointer"),
    ({"tl.store(out_ptr + row": "out_ptr.store(row", "mask=inside)": "inside)"}, "line 8:", "add the offsets"),
    ({MEAN: "mean = x.maximum(0.0)"}, "Write `tl.maximum(...)`"),
    ({MEAN: "mean = x.pow(2)"}, "Write `x * x`"),
    ({MEAN: "mean = x.float()"}, "`x.to(tl.float32)`"),
    ({"    row = tl.program_id(0)\n": "", "@triton.jit": "row = 1\n@triton.jit"}, "`row` has no value"),
    ({"axis=0": "dim=0"}, "spells `dim` as `axis`"),
    ({"x - mean": "x - average"}, "`average` has no value"),
    ({", width, TILE": ", TILE"}, "Keep the parameters"),
    ({"@triton.jit\n": ""}, "Put the line `@triton.jit` back"),
    ({"x - mean": "x + mean", MEAN: f"{MEAN}; print(mean)"}, "It printed:\n  [3.]"),
    # The interpreter gives the right values for each of these.
    ({MEAN: f"{MEAN}\n    print(mean)"}, "compiler would refuse it on a GPU, at line 8:", "Take the call out"),
    ({MEAN: f"{MEAN}\n    for _ in range(width):\n        break"}, "can't be left early"),
    ({MEAN: f"{MEAN}\n    total = 0.0\n    for _ in range(width):\n        total += x"}, "`total` changes its shape"),
    ({MEAN: f"for _ in range(width):\n        {MEAN}"}, "at line 9:", "`mean` has no value"),
    ({MEAN: f"{MEAN}\n    if inside:\n        x += 0"}, "`if` needs one truth value"),
    ({"@triton.jit": "ONE = [1]\n@triton.jit", "/ width": "/ width * ONE[0]"}, "at line 8:", "the notebook's `ONE`"),
    ({MEAN: f"{MEAN}; tl.dot(x[None, :], x[:, None])"}, "inner size of 16"),
]


RIGHT = [
    {},
    {"tl.sum(x, axis=0)": "x.sum()"},
    {"@triton.jit": "ONE = tl.constexpr(1)\n@triton.jit", "/ width": "/ width * ONE"},
    {", other=0.0": "", "tl.sum(x,": "tl.sum(tl.where(inside, x, 0.0),"},
    {MEAN: "mean = 0.0\n    for at in range(width):\n        mean += tl.load(x_ptr + row * width + at) / width"},
    {"@triton.jit": "@triton.jit\ndef total(x):\n    return tl.sum(x)\n@triton.jit", "tl.sum(x, axis=0)": "total(x)"},
]
pytestmark = needs_triton


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault[-1])
def test_a_fault_is_explained(fault):
    edits, *phrases = fault
    message = in_learners_process(verdict_on, edits)
    assert [phrase for phrase in ["not yet", *phrases] if phrase not in message] == [], message


@pytest.mark.parametrize("edits", RIGHT)
def test_a_right_kernel_passes_and_leaves_triton_and_the_notebook_as_they_were(edits):
    kernel = defined("centre_kernel", SOURCE, edits)
    before = set(kernel.fn.__globals__), tl.load, tl.core.full, tl.tensor.__add__, triton.JITFunction.__call__
    assert toy_checker().passes(kernel)
    assert (set(kernel.fn.__globals__), tl.load, tl.core.full, tl.tensor.__add__, triton.JITFunction.__call__) == before


@pytest.mark.slow
@pytest.mark.parametrize("edits", RIGHT)
def test_a_right_kernel_passes_where_triton_was_imported_to_compile(edits):
    assert in_learners_process(verdict_on, edits) == "centre_kernel: passed."


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr("helpers.course.checking.endless.EXPERIMENT_LINES", 100)
    assert "did not end" in verdict_on({MEAN: "while width > 0:\n        x += 1"})


def test_an_unwritten_kernel_stops_nothing(capsys):
    kernel = defined("centre_kernel", SOURCE, {"row = tl.program_id(0)": "raise NotImplementedError()"})
    toy_checker()(kernel)
    assert "not written yet" in capsys.readouterr().out and not toy_checker().passes(kernel)


def test_each_load_and_store_is_recorded():
    kernel = interpreted(defined("centre_kernel", SOURCE))
    assert launch(kernel, *CENTRE.examples[0]).tolist() == [[-2, -1, 3], [-3, 1, 2]]
    assert [tuple(vars(access).values()) for access in kernel.accesses[2:]] == [
        ((1,), False, "x_ptr", [3, 4, 5], 12),
        ((1,), True, "out_ptr", [3, 4, 5], 12),
    ]


def check_on_a_gpu_with_no_c_compiler(edits):
    race = mock.Mock(side_effect=RuntimeError("Failed to find C compiler."))
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("helpers.course.kernels.on_gpu.race", race),
        redirect_stdout(io.StringIO()) as printed,
        suppress(CheckFailed),
    ):
        toy_checker()(defined("centre_kernel", SOURCE, edits))
    return race.call_count, " ".join(printed.getvalue().split())


@pytest.mark.slow
def test_only_a_kernel_that_stays_in_bounds_reaches_the_gpu_and_a_gpu_that_fails_stops_nothing():
    assert in_learners_process(check_on_a_gpu_with_no_c_compiler, {"x - mean, mask=inside": "x - mean"}) == (0, "")
    launches, printed = in_learners_process(check_on_a_gpu_with_no_c_compiler, {})
    assert launches == 1 and "Failed to find C compiler" in printed


def test_on_a_gpu_a_kernel_is_compared_at_a_real_size_before_it_is_timed(monkeypatch):
    """The interpreter plays the GPU, and each side's time is the number of results that it gives."""
    from helpers.course.kernels import on_gpu

    monkeypatch.setattr(on_gpu, "do_bench", lambda action, return_mode: action().numel() / 1000)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a pretend GPU")
    right = on_gpu.race(CENTRE, interpreted(defined("centre_kernel", SOURCE)), "cpu")
    assert right.passed and right.detail.count("8192.0 microseconds") == 2

    only_when_narrow = defined("centre_kernel", SOURCE, {"/ width": "/ tl.minimum(width, 64)"})
    assert toy_checker().passes(only_when_narrow)
    assert on_gpu.race(CENTRE, interpreted(only_when_narrow), "cpu").status == "not yet"
