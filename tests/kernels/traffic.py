"""Count the bytes that one decode step moves, in Triton's interpreter: `python -m tests.kernels.traffic`.

The kernels' loads and stores are counted one by one. An op of torch's counts as reading its inputs and writing its
outputs once. Layers are alike, so one layer runs, and its bytes are multiplied. So do the programs of a product that
differ only in their columns, and those of attention that differ only in their key head, unless every program is asked
for.
"""

import argparse
import os
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

os.environ.setdefault("TRITON_INTERPRET", "1")

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from helpers.backends.fast.batch import Chunk
from helpers.backends.fast.blocks import blocks_needed
from helpers.backends.fast.cuda_graphs import bucketed_batch
from helpers.backends.fast.kv import Pool
from helpers.backends.fast.ops.torch_ops import TorchOps
from helpers.backends.fast.ops.triton_ops import TritonOps
from tests.kernels.interpreter import patching_once, watching
from tests.kernels.shapes import FORMATS, MODELS, blank_model, with_layers

BATCHES = {
    "1 row of 2,000": [2000],
    "8,000 and 3 of 100": [8000, *[100] * 3],
    "8,000 and 31 of 100": [8000, *[100] * 31],
}
CPU, META, DTYPE = torch.device("cpu"), torch.device("meta"), torch.bfloat16
aten = torch.ops.aten


class TorchBytes(TorchDispatchMode):
    """A matrix product only has its shapes worked out: its values are all zeros, and bf16 is slow on a CPU."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op is aten.mm.default:
            result = arguments[0].new_zeros(len(arguments[0]), arguments[1].shape[1])
        else:
            result = op(*arguments, **options or {})
        if not op.is_view and "empty" not in op.__name__ and op is not aten._unsafe_view.default:
            moved = [leaf for leaf in tree_leaves((arguments, result)) if isinstance(leaf, torch.Tensor)]
            if op in (aten.index.Tensor, aten.index_select.default):
                moved[0] = result  # Only the chosen elements are read.
            if op is aten.index_put_.default:
                moved[0] = moved[-1] = arguments[2]
            self.counts.update(dict.fromkeys(["all", "from memory"], sum(tensor.nbytes for tensor in moved)))
        return result


@contextmanager
def counting(every_program):
    """Count "all" bytes, and the bytes "from memory": those less the repeated loads of a product's activations.

    Each program of a product loads the same few rows of activations, which a GPU serves from its L2 cache.
    """
    counts, launch = Counter(), {}
    run_grid = GridExecutor.__call__

    def run_one_of_each(executor, *arguments, **options):
        name = "" if every_program else executor.fn.__name__
        launch["weight"] = 1
        if name == "attention_kernel":
            tokens, launch["kv_heads"], splits = executor.grid
            launch["weight"], executor.grid = launch["kv_heads"], (tokens, 1, splits)
        if name == "merge_kernel":
            launch["weight"], executor.grid = launch["kv_heads"], (executor.grid[0] // launch["kv_heads"],)
        if name == "product_kernel":
            outputs, tile_out = arguments[5], arguments[-1]
            if outputs % tile_out == 0:
                launch["weight"], executor.grid = executor.grid[0], (1, *executor.grid[1:])
        return run_grid(executor, *arguments, **options)

    def on_launch(name, tensors):
        x = tensors[0]
        launch["cached"] = range(x.data_ptr(), x.data_ptr() + x.nbytes) if name == "product_kernel" else range(0)
        counts["from memory"] += len(launch["cached"])

    def on_access(addresses, itemsize, is_store):
        nbytes = addresses.size * itemsize * launch["weight"]
        counts["all"] += nbytes
        if nbytes and int(addresses[0]) not in launch["cached"]:
            counts["from memory"] += nbytes

    with (
        patch.object(GridExecutor, "__call__", run_one_of_each),
        patching_once(),
        watching(on_launch, on_access),
        TorchBytes(counts),
        np.errstate(all="ignore"),
        torch.no_grad(),
    ):
        yield counts


def needed_bytes(config, weight_format, lengths):
    """A step must read each weight once, and each cached key and value once."""
    weights = blank_model(config, weight_format, TorchOps(), META, DTYPE).weights
    token_bytes = 2 * config.num_layers * config.num_kv_heads * config.head_dim * DTYPE.itemsize
    return sum(weight.nbytes for weight in weights.values()) + sum(lengths) * token_bytes


def moved_bytes(config, weight_format, lengths, ops, every_program=False):
    blocks = iter(range(sum(map(blocks_needed, lengths))))
    chunks = [Chunk([0], length - 1, [next(blocks) for _ in range(blocks_needed(length))], 1) for length in lengths]
    model = blank_model(with_layers(config, 1), weight_format, ops, CPU, DTYPE)
    pool = Pool.empty(model.config, sum(map(blocks_needed, lengths)) + 1, DTYPE, CPU)
    pool.blocks.zero_()
    batch = bucketed_batch(chunks, pool.spare_block, num_blocks=blocks_needed(8192))
    run_layers, in_layer = model.run_layers, Counter()

    def run_and_count(*arguments):
        in_layer.subtract(counts)
        x = run_layers(*arguments)
        in_layer.update(counts)
        return x

    model.run_layers = run_and_count
    with counting(every_program) as counts:
        model(pool.layers, batch)
    return {name: counts[name] + (config.num_layers - 1) * in_layer[name] for name in counts}


def ratios(config, weight_format, lengths, ops):
    needed = needed_bytes(config, weight_format, lengths)
    return {name: moved / needed for name, moved in moved_bytes(config, weight_format, lengths, ops).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="Llama-3.1-8B")
    parser.add_argument("--ops", choices=["triton", "torch"], default="triton")
    options = parser.parse_args()
    for batch_name, lengths in BATCHES.items():
        for weight_format in FORMATS:
            ops = TritonOps() if options.ops == "triton" else TorchOps()
            found = ratios(MODELS[options.model], weight_format, lengths, ops)
            line = f"{batch_name:20} {weight_format:6} from memory {found['from memory']:.3f}  all {found['all']:.3f}"
            print(line, flush=True)
