"""The model's step, through torch.export and AOTInductor."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from helpers.backends.fast.batch import MAX_STEP_TOKENS, Batch, Chunk, make_batch
from helpers.backends.fast.blocks import BLOCK_SIZE, blocks_needed
from helpers.backends.fast.cuda_graphs import bucket_of_blocks
from helpers.backends.fast.kv import Pool
from helpers.backends.fast.model import Model
from helpers.backends.fast.ops.build import find_compiler
from helpers.backends.sdpa import safe_sdpa
from helpers.errors import UsageError

WINDOWS_COMPILERS = ("cl", "clang-cl", "icx-cl")


class ExportableStep(nn.Module):
    """Takes the weights as input. If they were compiled in, every load would copy them to a temporary folder."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.names = sorted(model.weights)

    def forward(self, weights: Sequence[Tensor], pools: Sequence[Tensor], batch: Sequence[Tensor]) -> Tensor:
        named_weights = dict(zip(self.names, weights, strict=True))
        model = type(self.model)(self.model.config, named_weights, self.model.ops, self.model.dtype)
        return model(pools, Batch(*batch))


def trace_step(model: Model, max_length: int) -> ExportedProgram:
    """Export one graph for prefill and decode alike. Every size is dynamic, except the model's own."""
    # No size in the example is 1, which would be frozen, and no two are equal, which could tie them together.
    example = make_batch([Chunk([0] * 7, 0, [0], 2), Chunk([0] * 4, 0, [1], 1)], num_blocks=5)
    batch = list(example.to(model.device))
    pools = [layer.clone() for layer in Pool.empty(model.config, 6, model.dtype, model.device).layers]
    module = ExportableStep(model)
    weights = [model.weights[name] for name in module.names]

    names = ("token", "sequence", "column", "logits")
    token, sequence, column, logits = (Dim(name, min=1, max=MAX_STEP_TOKENS) for name in names)
    block = Dim("block", min=1, max=bucket_of_blocks(blocks_needed(max_length)))
    batch_dims = {"grid": {0: sequence, 1: column}, "tables": {0: sequence, 1: block}, "logits_indices": {0: logits}}
    dynamic_shapes = (
        [None] * len(weights),
        [{2: Dim("slot", min=BLOCK_SIZE)}] * len(pools),
        [batch_dims.get(name, {0: token}) for name in Batch._fields],
    )
    with torch.no_grad(), safe_sdpa(model.device):
        return torch.export.export(module, (weights, pools, batch), dynamic_shapes=dynamic_shapes, strict=False)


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


def compile_step(program: ExportedProgram, path: Path, device: torch.device) -> None:
    options = {
        "cpp.dynamic_threads": True,  # Or the package would keep the thread count of the exporting process.
        "cpp.cxx": (inductor_compiler(),),  # On Linux, Inductor would look only for g++.
    }
    with torch.no_grad(), safe_sdpa(device):  # The package keeps the SDPA kernel that is chosen now.
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)
