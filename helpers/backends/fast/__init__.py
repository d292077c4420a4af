"""Our own decoder behind the backend interface. A package is the same backend around an exported step.

Read `decoder.py` for the model, `ops.py` for its operations, and `blocks.py` for the cache's bookkeeping.
"""

import weakref
from collections.abc import Mapping, Sequence
from copy import deepcopy
from importlib.util import find_spec
from typing import Any, Self

import psutil
import torch
from torch import Tensor

from helpers.axes import Float
from helpers.backends.fast.batch import Batch, Run, make_batch, split_into_steps
from helpers.backends.fast.blocks import BLOCK_SIZE
from helpers.backends.fast.cache import PagedCache, Pool
from helpers.backends.fast.convert import convert
from helpers.backends.fast.decoder import Shape, empty_pool
from helpers.backends.fast.graphs import Step, compiled_step, replay_step
from helpers.backends.fast.native import pick_ops
from helpers.errors import UsageError, require_count
from helpers.loading.limits import configured_end_ids

CUDA_POOL_BLOCKS = 256
"""On CUDA a pool is never smaller than this, because resizing it loses its graphs."""


class FastBackend:
    """Rows join and leave at any time, and one `forward` may feed each a different number of tokens."""

    block_size: int | None = BLOCK_SIZE
    short_context: int | None = None
    prefix_tokens = 0
    cache_tokens: int | None = None
    """How many tokens a cache may hold before requests must wait. Left at None, it follows from the free memory."""

    def __init__(
        self,
        step: Step,
        shape: Shape,
        device: torch.device,
        dtype: torch.dtype,
        config: Any,
        generation_config: Any,
        *,
        context_length: int | None = None,
        graph_step: Step | None = None,
    ) -> None:
        """`graph_step`, if there is one, is recorded as a CUDA graph for steps that feed every row one token."""
        self.step, self.graph_step = step, graph_step
        self.shape, self.device, self.dtype = shape, device, dtype
        self.config, self.generation_config = config, generation_config
        self.context_length: int = context_length or config.max_position_embeddings
        self.vocab_size = shape.vocab_size
        self.end_ids = configured_end_ids(config, generation_config)
        self._spare_pools: list[Pool] = []

    @classmethod
    def from_transformers(cls, model: Any, device: torch.device, dtype: torch.dtype, quant: str | None = None) -> Self:
        decoder = convert(model, pick_ops(device, dtype), device, dtype, quant)
        configs = deepcopy(model.config), deepcopy(model.generation_config)
        graph_step = None
        if device.type == "cuda":
            graph_step = compiled_step(decoder) if find_spec("triton") else decoder.step
        return cls(decoder.step, decoder.shape, device, dtype, *configs, graph_step=graph_step)

    @torch.inference_mode()
    def new_cache(self) -> PagedCache:
        spare = self._spare_pools
        pool = spare.pop() if spare else Pool(empty_pool(self.shape, 0, self.dtype, self.device))
        for layer in pool.layers:
            layer.zero_()  # One cache's overflow must not become the next one's NaN.
        limit = (self.cache_tokens or self._affordable_tokens()) // BLOCK_SIZE
        if self.graph_step is None:
            return PagedCache(pool, limit)
        cache = PagedCache(pool, limit, floor=CUDA_POOL_BLOCKS)
        weakref.finalize(cache, _keep_pool, vars(cache), spare)  # Passing the cache itself would keep it alive.
        return cache

    def _affordable_tokens(self) -> int:
        """What a third of the free memory holds: as a pool grows, the old one and the new exist side by side."""
        if self.device.type == "cuda":
            unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            free = torch.cuda.mem_get_info(self.device)[0] + unused
        else:
            free = psutil.virtual_memory().available
        per_token = 2 * len(self.shape.windows) * self.shape.kv_heads * self.shape.head_dim * self.dtype.itemsize
        return free // 3 // per_token

    def fits(self, cache: PagedCache, lengths: Mapping[int, int]) -> bool:
        return cache.fits(lengths)

    def share(self, cache: PagedCache, row: int, source: int, length: int) -> int:
        return cache.blocks.share(row, source, length)

    @torch.inference_mode()
    def forward(
        self, cache: PagedCache, feeds: Mapping[int, Sequence[int]], last: int = 1
    ) -> Float[Tensor, "row last vocab"]:
        starts = {row: cache.blocks.lengths.get(row, 0) for row in feeds}
        lengths = {row: starts[row] + len(tokens) for row, tokens in feeds.items()}
        self._check(feeds, lengths, last)
        cache.reserve(lengths)
        cache.tokens |= {row: [*cache.tokens.get(row, [])[: starts[row]], *tokens] for row, tokens in feeds.items()}
        runs = [Run(tokens, starts[row], cache.blocks.tables[row], last) for row, tokens in feeds.items()]
        logits = [self._run(cache.pool, step) for step in split_into_steps(runs)]
        cache.blocks.lengths.update(lengths)  # Only now, so that an interrupted forward leaves every row as it was.
        return (logits[0] if len(logits) == 1 else torch.cat(logits)).view(len(feeds), last, -1)

    def _check(self, feeds: Mapping[int, Sequence[int]], lengths: Mapping[int, int], last: int) -> None:
        """Compiled code trusts its input, and would answer a bad one with nonsense or a crash."""
        require_count("last", last)
        if not feeds or min(map(len, feeds.values())) < last:
            raise UsageError(f"Logits for the last {last} positions need as many new tokens; feed each row that many.")
        for row, tokens in feeds.items():
            if min(tokens) < 0 or max(tokens) >= self.vocab_size:
                raise UsageError(f"Row {row} has a token id outside 0 to {self.vocab_size - 1}; check the tokenizer.")
            if lengths[row] > self.context_length:
                raise UsageError(
                    f"Row {row} would hold {lengths[row]} tokens, and the limit is {self.context_length}; shorten it."
                )

    def _run(self, pool: Pool, runs: Sequence[Run]) -> Float[Tensor, "pick vocab"]:
        if self.graph_step is not None and all(len(run.tokens) == run.wanted == 1 for run in runs):
            return replay_step(self.graph_step, pool, runs)
        batch = make_batch(runs)
        if self.device.type != "cpu":
            batch = Batch(*(tensor.to(self.device, non_blocking=self.device.type == "cuda") for tensor in batch))
        logits = self.step(pool.layers, batch)
        return logits if any(run.wanted for run in runs) else logits[:0]

    @torch.inference_mode()
    def crop(self, cache: PagedCache, row: int, length: int) -> int:
        return cache.crop(row, max(length, 0))

    def free(self, cache: PagedCache, row: int) -> None:
        self.crop(cache, row, 0)

    def forget_prefixes(self) -> None:
        pass

    def bytes_read(self) -> int:
        """The bytes of weights that a step reads. Of an embedding that is not also the head, it reads only a row."""
        owner: Any = getattr(self.step, "__self__", self.step)  # A Decoder, or a package's step.
        return sum(weight.nbytes for name, weight in owner.weights.items() if name != "embedding")

    def as_transformers(self) -> Any:
        from helpers.backends.generation import BackendForCausalLM

        return BackendForCausalLM(deepcopy(self.config), self)


def _keep_pool(cache_fields: dict[str, Any], spare: list[Pool]) -> None:
    """Pass a dead cache's pool on to the next cache, which then has no graphs to record."""
    if cache_fields["pool"].capacity == CUDA_POOL_BLOCKS:
        spare[:] = [cache_fields["pool"]]
