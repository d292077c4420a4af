"""The CUDA path: what a CPU can run of it, and then the whole on a GPU, with random weights."""

import gc

import pytest
import torch

from helpers.backends.fast import cuda_graphs
from helpers.backends.fast.backend import FastBackend
from helpers.backends.fast.batch import Chunk, make_batch
from helpers.backends.fast.kv import Pool
from tests.backends.support import CPU, assert_logits, assert_rows_come_and_go, fast, random_tokens, variant

CUDA = torch.device("cuda")


@pytest.fixture
def recorded(monkeypatch):
    """Stand in for a CUDA graph, which is tied to the pool and the shapes that it was recorded with."""
    shapes = []

    class CudaGraph:
        def __init__(self, step, pool, batch):
            self.step, self.layers, self.shapes = step, pool.layers, [tensor.shape for tensor in batch]
            shapes.append(tuple(batch.tables.shape))
            step(pool.layers, batch)

        def replay(self, batch):
            assert [tensor.shape for tensor in batch] == self.shapes
            return self.step(self.layers, batch)

    monkeypatch.setattr(cuda_graphs, "CudaGraph", CudaGraph)
    return shapes


def with_graphs(model, compiled=False):
    ours = fast(model).model
    graph_step = cuda_graphs.compiled_step(ours, "aot_eager") if compiled else ours
    return FastBackend(ours, model.config, None, graph_step=graph_step)


@pytest.mark.parametrize("name", ["mistral", "phi4"])
def test_buckets_change_no_answer_and_the_pool_is_allocated_once(recorded, name):
    model = variant(name)
    backend, pools = with_graphs(model), set()
    for _ in range(2):
        assert_rows_come_and_go(backend, model)
        gc.collect()
        backend.forget_prefixes()
        pools.add(backend.store.pool)
    assert recorded == [(1, 16), (2, 16), (4, 16)]
    assert len(pools) == 1


def test_a_pool_that_has_to_grow_is_recorded_again(recorded):
    model = variant("llama3", max_position_embeddings=512)
    backend, tokens = with_graphs(model), random_tokens(258)
    backend.cache_tokens = 20 * 16
    cache = backend.new_cache()
    backend.forward(cache, {0: tokens[:255]})
    for length in (256, 257, 258):
        if length == 258:
            backend.forward(cache, {1: [1] * 100})
        assert_logits(backend.forward(cache, {0: [tokens[length - 1]]})[0], model, tokens[:length])
    assert recorded == [(1, 16), (1, 32), (1, 32)]


@pytest.mark.parametrize("quant", [None, "w8"])
@pytest.mark.parametrize("name", ["llama3", "qwen2 window", "gemma3 capped", "phi4"])
def test_a_step_stays_on_its_device_and_reads_no_value_back(name, quant):
    """Meta tensors hold no values, so what would wait for a GPU fails on them, as does mixing in a CPU's tensor."""
    backend = FastBackend.from_transformers(variant(name), torch.device("meta"), torch.bfloat16, quant)
    cache = backend.new_cache()
    for feeds in ({0: [1, 2, 3]}, {0: [4], 1: [5] * 40}, {0: [6], 1: [7]}):
        logits = backend.forward(cache, feeds)
        assert (logits.device.type, logits.dtype, logits.shape) == ("meta", torch.float32, (len(feeds), 1, 50))


@pytest.mark.slow
@pytest.mark.parametrize("quant", [None, "w8"])
def test_the_step_has_no_graph_break(quant, monkeypatch):
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    model = fast(variant("gemma3 capped"), quant).model
    batch, pool = make_batch([Chunk([1, 2, 3], 0, [0], 1)]), Pool.empty(model.config, 1, torch.float32, CPU)
    pool.clear([0])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(pool.layers, batch), model(pool.layers, batch))


@pytest.mark.slow
def test_one_compiled_layer_serves_every_bucket_and_every_layer(recorded, monkeypatch):
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    graphs = []
    for num_layers in (1, 3):
        torch._dynamo.reset()
        before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        model = variant("llama3", num_hidden_layers=num_layers)
        assert_rows_come_and_go(with_graphs(model, compiled=True), model)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"] - before)
    assert 0 < graphs[0] == graphs[1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "atol"),
    [
        *((name, torch.float32, 5e-3) for name in ("llama3", "mistral", "qwen3", "gemma3", "phi4", "smollm3")),
        ("qwen2", torch.bfloat16, 0.8),
    ],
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
    assert len(backend.store.pool.graphs) == 1
    assert torch.cat(logits).isfinite().all() and not torch.equal(logits[0], logits[1])
