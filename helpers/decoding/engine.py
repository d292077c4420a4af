"""The one loop: schedule, forward, sample, retire. `generate`, streams, chats and jobs all call its `step`."""

import logging
import traceback
from threading import Lock
from typing import NamedTuple
from weakref import WeakKeyDictionary

from helpers.decoding.backend import Backend, KVCache
from helpers.decoding.request import Request
from helpers.decoding.sampler import BadLogitsError, Sample, Sampler
from helpers.decoding.scheduler import Scheduler
from helpers.decoding.speculative import Drafter, Speculator

DEFAULT_BATCH_SIZE = 32
DEFAULT_TOKEN_BUDGET = 512


class Output(NamedTuple):
    """What one step did for one request."""

    request: Request
    samples: list[Sample]
    """The new tokens, an end token included: one, several after a good draft, or none if the request failed."""


class Engine:
    """Any thread may call `add` and `abort`, also during a step. Neither waits for the step to end."""

    def __init__(
        self, backend: Backend, batch_size: int = DEFAULT_BATCH_SIZE, token_budget: int = DEFAULT_TOKEN_BUDGET
    ) -> None:
        self.backend = backend
        self.batch_size = batch_size
        self.cache: KVCache = backend.new_cache()
        self.scheduler = Scheduler(self.cache, batch_size, token_budget, backend.block_size)
        self.sampler = Sampler()
        self._speculators: WeakKeyDictionary[Request, Speculator] = WeakKeyDictionary()
        self._stepping = Lock()

    @property
    def num_requests(self) -> int:
        """How many requests are waiting or running."""
        return len(self.scheduler.waiting) + len(self.scheduler.running)

    def add(self, request: Request, drafter: Drafter | None = None) -> None:
        """Queue a request. A request that has a drafter runs alone."""
        if drafter:
            self._speculators[request] = Speculator(drafter)
            request.runs_alone = True
        self.scheduler.waiting.append(request)

    def abort(self, request: Request) -> None:
        """End a request. It gets no more tokens, and its blocks are freed at once, or when the running step ends."""
        request.finish_reason = request.finish_reason or "abort"
        if self._stepping.acquire(blocking=False):
            try:
                self.scheduler.retire()
            finally:
                self._stepping.release()

    def step(self) -> list[Output]:
        """Run one forward pass. Return an output for each request that got a token or failed."""
        with self._stepping:
            counts = self.scheduler.schedule()
            try:
                outputs = self._run(counts) if counts else []
            except Exception as error:
                outputs = self._isolate(error, list(counts))
            except BaseException:  # After Ctrl-C, a request's count of cached tokens may not match the cache.
                self.scheduler.preempt_all()
                raise
            self.scheduler.retire()
            if not self.num_requests:
                self.scheduler.batch_size = self.batch_size
            return outputs

    def _run(self, counts: dict[Request, int]) -> list[Output]:
        first = next(iter(counts))
        if first in self._speculators and counts[first] == first.num_uncached:
            samples = self._speculators[first].step(self.backend, self.cache, first, self.sampler)
            return self._append(first, samples)

        feeds = {}
        for request, count in counts.items():
            feeds[request.sequence] = request.tokens[request.num_cached : request.num_cached + count]
        logits = self.backend.forward(self.cache, feeds)[:, -1]

        for request, count in counts.items():
            request.num_cached += count
        # A request in the middle of its prompt gets no token. If its logits hold NaN it fails now, before another
        # request shares this chunk's blocks.
        ready = [None if request.num_uncached else request for request in counts]
        outputs = []
        for request, sample in zip(counts, self.sampler.sample(logits, ready), strict=True):
            if sample is None:
                outputs += self._fail(request, request.error or BadLogitsError())
            elif not request.num_uncached:
                outputs += self._append(request, [sample])
        return outputs

    def _append(self, request: Request, samples: list[Sample]) -> list[Output]:
        """Give a request its new tokens, up to the token that ends it."""
        if not request.num_generated:
            request.num_reused = self.cache.num_reused(request.sequence)
        appended = []
        for sample in samples:
            if not request.finish_reason:
                request.append(sample.token_id)
                appended.append(sample)
        if request.finish_reason:
            self._forget(request)
        elif len(request.tokens) - 1 == self.backend.short_context:
            self.scheduler.preempt(request)  # LongRoPE changes its frequencies here, so the cached keys are stale.
        return [Output(request, appended)] if appended else []

    def _fail(self, request: Request, error: Exception) -> list[Output]:
        request.error = error
        request.finish_reason = "error"
        self._forget(request)
        return [Output(request, [])]

    def _forget(self, request: Request) -> None:
        request.token_mask = None  # A grammar's parser can take megabytes, and the caller may keep the request.
        self.sampler.forget(request)
        self._speculators.pop(request, None)

    def _isolate(self, error: Exception, requests: list[Request]) -> list[Output]:
        """After a failed step, try smaller and smaller batches. Only a request that fails alone gets the error.

        A batch that was merely too large for the memory goes on at the smaller size, until the engine is idle.
        """
        traceback.clear_frames(error.__traceback__)  # The frames hold the failed step's tensors.
        if len(requests) == 1:
            self.scheduler.batch_size = self.batch_size
            return self._fail(requests[0], error)
        self.scheduler.batch_size = len(requests) // 2
        self.scheduler.preempt_all()
        message = "A batch of %d failed with %s; the batch size is now %d."
        logging.getLogger(__name__).warning(message, len(requests), type(error).__name__, self.scheduler.batch_size)
        return []
