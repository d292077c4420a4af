"""The native products that read packed words, against their twins."""

import shutil
import subprocess
from math import ceil
from pathlib import Path

import pytest
import torch

from helpers.backends.fast.ops import build, native
from helpers.backends.fast.ops.torch_ops import TorchOps, Words
from helpers.quant import nf4

pytestmark = pytest.mark.slow
SHAPES = [(1, 1), (33, 7), (64, 96), (250, 40), (600, 141)]
ROWS = [*range(1, 10), 16, 17, 65, native.DIRECT_ROWS + 1]


@pytest.fixture
def ops():
    return native.NativeOps(build.build_library())


def random_words(outputs, inputs, bits, group_size, scale_dtype=torch.float16):
    words = torch.randint(-(2**31), 2**31, (ceil(inputs * bits / 32), outputs)).int()
    scales = torch.randn(ceil(inputs / group_size), outputs) / 2**bits
    return Words(words, scales.to(scale_dtype), outputs, bits, group_size)


def in_panels(ops, value):
    if isinstance(value, Words):
        return value._replace(words=in_panels(ops, value.words), scales=in_panels(ops, value.scales))
    return ops.pack(value.T).contiguous() if value is not None and value.ndim == 2 else value


def assert_equals_twin(ops, op, inputs, matrix, *others):
    for rows in ROWS:
        x, bias = torch.randn(rows, inputs), torch.randn(matrix.outputs) if rows % 2 else None
        x[0, :16] = 0
        x[-1, -1] = 50
        actual = getattr(ops, op)(x, *(in_panels(ops, each) for each in (matrix, *others)), bias)
        torch.testing.assert_close(actual, getattr(TorchOps(), op)(x, matrix, *others, bias), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_integer_linear_equals_torch(ops, bits, outputs, inputs):
    torch.manual_seed(0)
    assert_equals_twin(ops, "integer_linear", inputs, random_words(outputs, ceil(inputs / 32) * 32, bits, 32))


@pytest.mark.parametrize(
    ("bits", "group_size", "scale_dtype"),
    [(4, 32, torch.float16), (4, 8, torch.float32), (8, 128, torch.float16), (2, 16, torch.float16)],
)
@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_gptq_linear_equals_torch(ops, bits, group_size, scale_dtype, outputs, inputs):
    torch.manual_seed(0)
    matrix = random_words(outputs, inputs, bits, group_size, scale_dtype)
    assert_equals_twin(ops, "gptq_linear", inputs, matrix, torch.randint(2**bits, matrix.scales.shape).byte())


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_nf4_linear_equals_torch(ops, scale_dtype, outputs, inputs):
    torch.manual_seed(0)
    matrix = random_words(outputs, inputs, 4, 64, scale_dtype)
    assert_equals_twin(ops, "nf4_linear", inputs, matrix, torch.tensor(nf4.LEVELS))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_does_not_hide_an_overflow_or_pass_it_to_another_row(ops, bits, bad):
    x = torch.ones(2, 64)
    x[0, 37] = bad
    product = ops.integer_linear(x, in_panels(ops, random_words(32, 64, bits, 32)), None)
    assert not product[0].isfinite().any() and product[1].isfinite().all()


def test_words_that_do_not_fit_their_format_are_refused(ops):
    matrix, x = in_panels(ops, random_words(32, 64, 4, 32)), torch.ones(1, 64)
    for changes in ({"bits": 8}, {"bits": 3}, {"group_size": 64}, {"outputs": 33}, {"scales": matrix.scales.float()}):
        with pytest.raises(RuntimeError, match=r"must be|need groups"):
            ops.integer_linear(x, matrix._replace(**changes), None)


@pytest.mark.parametrize(
    ("compiler", "flags", "features"),
    [
        ("g++", [], []),
        ("g++", ["-mavx2"], ["avx2"]),
        ("g++", ["-mavx512bw"], ["avx512_bw"]),
        ("g++", ["-mavx512bw", "-mavx512vnni"], ["avx512_vnni"]),
        ("aarch64-linux-gnu-g++", ["-static"], []),
        ("aarch64-linux-gnu-g++", ["-static", "-march=armv8.2-a+dotprod"], []),
    ],
)
def test_the_dot_product_is_exact_on_every_instruction_set(compiler, flags, features, tmp_path):
    emulator = ["qemu-aarch64"] if compiler.startswith("aarch64") else []
    if not all(map(shutil.which, [compiler, *emulator])) or not all(map(torch.cpu.get_capabilities().get, features)):
        pytest.skip("This machine can't run that instruction set.")
    source, program = Path(__file__).with_name("dot_check.cpp"), tmp_path / "check"
    subprocess.run([compiler, "-O2", "-std=c++20", *flags, f"-I{build.SOURCES}", source, "-o", program], check=True)
    assert subprocess.run([*emulator, program], capture_output=True, text=True).stdout == "0 0\n"
