"""The decoder's step, through torch.export and AOTInductor."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from helpers.backends.fast.batch import MAX_STEP_TOKENS, Batch, Run, make_batch
from helpers.backends.fast.blocks import BLOCK_SIZE, blocks_needed
from helpers.backends.fast.build import find_compiler
from helpers.backends.fast.decoder import Decoder, empty_pool
from helpers.backends.fast.graphs import bucket_of_blocks
from helpers.backends.fast.ops import TorchOps
from helpers.errors import UsageError

WINDOWS_COMPILERS = ("cl", "clang-cl", "icx-cl")


class ExportableStep(nn.Module):
    """Takes the weights as input. Compiled in, they would be copied to a temporary folder at every load."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.shape, self.names, self.ops = decoder.shape, sorted(decoder.weights), decoder.ops

    def forward(self, weights: Sequence[Tensor], pool: Sequence[Tensor], batch: Sequence[Tensor]) -> Tensor:
        decoder = Decoder(self.shape, dict(zip(self.names, weights, strict=True)), self.ops)
        return decoder.step(pool, Batch(*batch), TorchOps.layer)  # Op by op: compiled code calls them cheaply.


def trace_step(decoder: Decoder, max_length: int) -> ExportedProgram:
    """Export one graph for prefill and decode alike, with every size but the model's own left open."""
    # No size in the example is 1, which would be frozen, and no two are equal, which could tie them together.
    example = make_batch([Run([0] * 7, 0, [0], 2), Run([0] * 4, 0, [1], 1)], blocks=5)
    batch = [tensor.to(decoder.device) for tensor in example]
    pool = empty_pool(decoder.shape, 6 * BLOCK_SIZE, decoder.dtype, decoder.device)
    module = ExportableStep(decoder)
    weights = [decoder.weights[name] for name in module.names]

    token, row, column, pick = (Dim(name, min=1, max=MAX_STEP_TOKENS) for name in ("token", "row", "column", "pick"))
    block = Dim("block", min=1, max=bucket_of_blocks(blocks_needed(max_length)))
    sizes = {"grid": {0: row, 1: column}, "tables": {0: row, 1: block}, "picks": {0: pick}}
    open_sizes = (
        [None] * len(weights),
        [{2: Dim("slot", min=BLOCK_SIZE)}] * len(pool),
        [sizes.get(name, {0: token}) for name in Batch._fields],
    )
    with torch.no_grad():
        return torch.export.export(module, (weights, pool, batch), dynamic_shapes=open_sizes, strict=False)


def inductor_compiler() -> str:
    """The C++ compiler for Inductor. On Windows, Inductor runs CXX or else `cl`, always with MSVC's flags."""
    if sys.platform != "win32":
        return find_compiler()
    name = os.environ.get("CXX", "cl")
    if Path(name).stem.lower() not in WINDOWS_COMPILERS:
        raise UsageError(f"CXX is {name}, and on Windows torch compiles only with MSVC's flags; unset CXX to use `cl`.")
    if (found := shutil.which(name)) is None:
        raise UsageError(
            f"On Windows torch compiles with MSVC, and `{name}` is not on the PATH; install the Visual Studio Build "
            'Tools, and start again from their "x64 Native Tools Command Prompt".'
        )
    return found


def compile_step(program: ExportedProgram, path: Path) -> None:
    options = {
        "cpp.dynamic_threads": True,  # Or the package would keep the thread count of the exporting process.
        "cpp.cxx": (inductor_compiler(),),  # On Linux, Inductor would look only for g++.
    }
    with torch.no_grad():
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)
