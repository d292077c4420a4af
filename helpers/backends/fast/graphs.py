"""Decoding on CUDA. Launching a step's kernels takes longer than running them, so it is recorded and replayed.

A recording fixes every shape and address. So shapes are rounded up to a few buckets, and each pool keeps its own.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from helpers.axes import Float
from helpers.backends.fast.batch import Batch, Run, blocks_read, make_batch
from helpers.backends.fast.cache import LayerPool, Pool
from helpers.backends.fast.decoder import Decoder
from helpers.backends.fast.ops import TorchOps

Step = Callable[[Sequence[LayerPool], Batch], Float[Tensor, "pick vocab"]]

MIN_BUCKET_BLOCKS = 16


def bucket(size: int) -> int:
    """Round up to a power of two."""
    return 1 << (size - 1).bit_length()


def bucket_of_blocks(blocks: int) -> int:
    """Short rows share one bucket, since reading a few spare blocks costs less than recording another graph."""
    return max(bucket(blocks), MIN_BUCKET_BLOCKS)


def bucketed_batch(runs: Sequence[Run]) -> Batch:
    """Fill the bucket with copies of the last row, which write the same values to the same slot, and so do no harm."""
    filled = [*runs] + [runs[-1]] * (bucket(len(runs)) - len(runs))
    return make_batch(filled, bucket_of_blocks(blocks_read(runs)))


def compiled_step(decoder: Decoder, backend: str = "inductor") -> Step:
    """Compile one layer and use it for all, which takes a fraction of the time that compiling each would."""
    layer = torch.compile(TorchOps.layer, fullgraph=True, backend=backend)

    def step(pool: Sequence[LayerPool], batch: Batch) -> Tensor:
        with torch._dynamo.config.patch(recompile_limit=256):  # The limit counts every model in the process.
            return decoder.step(pool, batch, layer)

    return step


class Recording:
    """One step as a CUDA graph, with the tensors that it reads and writes."""

    def __init__(self, step: Step, pool: Pool, batch: Batch) -> None:
        self.device = pool.layers[0].device
        self.batch = Batch(*(tensor.to(self.device) for tensor in batch))
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step(pool.layers, self.batch)  # Compiling and tuning can't be recorded. A step is safe to repeat.
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.logits = step(pool.layers, self.batch)

    def replay(self, batch: Batch) -> Float[Tensor, "pick vocab"]:
        with torch.cuda.device(self.device):
            for recorded, new in zip(self.batch, batch, strict=True):
                recorded.copy_(new, non_blocking=True)
            self.graph.replay()
        return self.logits.clone()  # The next replay overwrites the original.


def replay_step(step: Step, pool: Pool, runs: Sequence[Run]) -> Float[Tensor, "row vocab"]:
    """Decode one token for each run, recording the step first if its bucket is new to this pool."""
    batch = bucketed_batch(runs)
    rows, blocks = batch.tables.shape
    if (rows, blocks) not in pool.graphs:
        pool.graphs[rows, blocks] = Recording(step, pool, batch)
    return pool.graphs[rows, blocks].replay(batch)[: len(runs)]
