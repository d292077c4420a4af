"""The CUDA path: what a CPU can run of it, and then the whole on a GPU, with random weights."""

import gc

import pytest
import torch

from helpers.backends.fast import CUDA_POOL_BLOCKS, FastBackend, graphs
from helpers.backends.fast.batch import Run, make_batch
from helpers.backends.fast.convert import convert
from helpers.backends.fast.decoder import empty_pool
from helpers.backends.fast.ops import TorchOps
from tests.backends.support import CPU, assert_logits, assert_rows_come_and_go, fast, random_tokens, variant

CUDA = torch.device("cuda")


@pytest.fixture
def recorded(monkeypatch):
    """Stand in for a CUDA graph, which is tied to the pool and the shapes that it was recorded with."""
    shapes = []

    class Recording:
        def __init__(self, step, pool, batch):
            self.step, self.layers, self.shapes = step, pool.layers, [tensor.shape for tensor in batch]
            shapes.append(tuple(batch.tables.shape))
            step(pool.layers, batch)

        def replay(self, batch):
            assert [tensor.shape for tensor in batch] == self.shapes
            return self.step(self.layers, batch)

    monkeypatch.setattr(graphs, "Recording", Recording)
    return shapes


def test_buckets_change_no_answer_and_outlive_their_cache(recorded):
    model = variant("mistral")
    backend = fast(model)
    backend.graph_step = backend.step
    for _ in range(2):
        assert_rows_come_and_go(backend, model)
        gc.collect()
    assert recorded == [(1, 16), (2, 16), (4, 16)]


def test_a_pool_that_grows_is_recorded_again(recorded):
    model = variant("llama3", max_position_embeddings=512)
    backend, tokens = fast(model), random_tokens(258)
    backend.graph_step = backend.step
    cache = backend.new_cache()
    backend.forward(cache, {0: tokens[:255]})
    for length in (256, 257, 258):
        if length == 258:
            backend.forward(cache, {row: [1] for row in range(1, CUDA_POOL_BLOCKS)} | {999: [1, 2]})
        assert_logits(backend.forward(cache, {0: [tokens[length - 1]]})[0], model, tokens[:length])
    assert recorded == [(1, 16), (1, 32), (1, 32)]


@pytest.mark.parametrize("quant", [None, "w8"])
@pytest.mark.parametrize("name", ["llama3", "qwen2 window"])
def test_a_step_stays_on_its_device_and_reads_no_value_back(name, quant):
    """Meta tensors hold no values, so what would wait for a GPU fails on them, as does mixing in a CPU's tensor."""
    backend = FastBackend.from_transformers(variant(name), torch.device("meta"), torch.bfloat16, quant)
    cache = backend.new_cache()
    for feeds in ({0: [1, 2, 3]}, {0: [4], 1: [5] * 40}, {0: [6], 1: [7]}):
        logits = backend.forward(cache, feeds)
        assert (logits.device.type, logits.dtype, logits.shape) == ("meta", torch.float32, (len(feeds), 1, 50))


@pytest.mark.slow
@pytest.mark.parametrize("quant", [None, "w8"])
def test_the_step_has_no_graph_break(quant):
    decoder = convert(variant("qwen2 window"), TorchOps(), CPU, torch.float32, quant)
    batch, pool = make_batch([Run([1, 2, 3], 0, [0], 1)]), empty_pool(decoder.shape, 16, torch.float32, CPU)
    compiled = torch.compile(decoder.step, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(pool, batch), decoder.step(pool, batch))


@pytest.mark.slow
def test_one_compiled_layer_serves_every_bucket(recorded):
    model = variant("llama3")
    decoder = convert(model, TorchOps(), CPU, torch.float32)
    graph_step = graphs.compiled_step(decoder, "aot_eager")
    backend = FastBackend(decoder.step, decoder.shape, CPU, torch.float32, model.config, None, graph_step=graph_step)
    assert_rows_come_and_go(backend, model)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "atol"),
    [("llama3", torch.float32, 5e-3), ("mistral", torch.float32, 5e-3), ("qwen2", torch.bfloat16, 0.8)],
)
def test_cuda_matches_transformers(name, dtype, atol):
    model = variant(name)
    backend = FastBackend.from_transformers(model, CUDA, dtype)
    for _ in range(2):
        assert_rows_come_and_go(backend, model, atol)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", [None, "w8"])
def test_cuda_decodes_without_waiting_for_the_device(quant):
    backend = FastBackend.from_transformers(variant("llama3"), CUDA, torch.bfloat16, quant)
    cache = backend.new_cache()
    backend.forward(cache, {0: [1, 2, 3]})
    backend.forward(cache, {0: [4]})
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = [backend.forward(cache, {0: [token]}) for token in range(30)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(cache.pool.graphs) == 1
    assert torch.cat(logits).isfinite().all() and not torch.equal(logits[0], logits[1])
