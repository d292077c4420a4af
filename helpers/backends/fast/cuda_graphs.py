"""Decoding on CUDA. Launching a step's kernels takes longer than running them, so a step is recorded and replayed.

A CUDA graph fixes every shape and address. So shapes are rounded up to a few buckets, and each pool has its own graphs.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from helpers.axes import Float
from helpers.backends.fast.batch import Batch, Chunk, longest_table, make_batch
from helpers.backends.fast.kv import LayerPool, Pool
from helpers.backends.fast.model import Layer, Model

Step = Callable[[Sequence[LayerPool], Batch], Float[Tensor, "logits vocab"]]

MIN_BUCKET_BLOCKS = 16


def bucket(size: int) -> int:
    """Round up to a power of two."""
    return 1 << (size - 1).bit_length()


def bucket_of_blocks(num_blocks: int) -> int:
    """Short sequences share one bucket, since reading a few spare blocks costs less than recording another graph."""
    return max(bucket(num_blocks), MIN_BUCKET_BLOCKS)


def bucketed_batch(chunks: Sequence[Chunk]) -> Batch:
    """Fill the bucket with copies of the last chunk. They only write the same values to the same slot again."""
    copies = [chunks[-1]] * (bucket(len(chunks)) - len(chunks))
    return make_batch([*chunks, *copies], bucket_of_blocks(longest_table(chunks)))


def compiled_step(model: Model, backend: str = "inductor") -> Step:
    """Compile `Layer.forward` and use it for every layer, which is far quicker than compiling the whole model."""
    run_layer = torch.compile(Layer.forward, fullgraph=True, backend=backend)
    compiled = Model(model.config, model.weights, model.ops, model.dtype, run_layer)

    def step(pools: Sequence[LayerPool], batch: Batch) -> Tensor:
        with torch._dynamo.config.patch(recompile_limit=256):  # The limit counts every model in the process.
            return compiled(pools, batch)

    return step


class CudaGraph:
    """One recorded step, with the tensors that it reads and writes."""

    def __init__(self, step: Step, pool: Pool, batch: Batch) -> None:
        self.device = pool.blocks.device
        self.batch = batch.to(self.device)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step(pool.layers, self.batch)  # Compiling and tuning can't be recorded. A step is safe to repeat.
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.logits = step(pool.layers, self.batch)

    def replay(self, batch: Batch) -> Float[Tensor, "logits vocab"]:
        with torch.cuda.device(self.device):
            for recorded, new in zip(self.batch, batch, strict=True):
                recorded.copy_(new, non_blocking=True)
            self.graph.replay()
        return self.logits.clone()  # The next replay overwrites the original.


def replay_step(step: Step, pool: Pool, chunks: Sequence[Chunk]) -> Float[Tensor, "sequence vocab"]:
    """Decode one token for each chunk. If this pool has no graph for the bucket yet, record one first."""
    batch = bucketed_batch(chunks)
    num_sequences, num_blocks = batch.tables.shape
    if (num_sequences, num_blocks) not in pool.graphs:
        pool.graphs[num_sequences, num_blocks] = CudaGraph(step, pool, batch)
    return pool.graphs[num_sequences, num_blocks].replay(batch)[: len(chunks)]
