"""What /metrics reports, in Prometheus's format. No label holds anything that a client wrote."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from helpers.completion import Reply
from helpers.serve.engine_thread import Event
from helpers.text_engine import Load

SECONDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100]


class Metrics:
    """Each server has a registry of its own, so that one process can run several."""

    def __init__(self, load: Callable[[], Load]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._gauge("requests_running", "Replies in the batch.", lambda: load().running)
        self._gauge("requests_waiting", "Replies in the queue.", lambda: load().waiting)
        self._gauge("kv_blocks_in_use", "Cache blocks that running replies hold.", lambda: load().blocks_in_use)
        self._gauge("kv_blocks_evictable", "Cache blocks kept for later prompts.", lambda: load().blocks_evictable)
        self.refusals = self._counter("refusals", "Completion requests that were refused.", "status")
        self.replies = self._counter("replies", "Replies that have ended.", "finish_reason")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts, counted for each reply.")
        self.cached_tokens = self._counter("cached_tokens", "Tokens of prompts that were not computed again.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens of replies.")
        self.first_token = self._histogram("time_to_first_token", "From a request's arrival, with its wait.")
        self.per_token = self._histogram("time_per_output_token", "A reply's mean, after its first token.")

    def record_start(self, reply: Reply, seconds: float) -> None:
        self.first_token.observe(seconds)
        self.prompt_tokens.inc(len(reply.request.prompt))
        self.cached_tokens.inc(reply.request.num_reused)

    def record_end(self, event: Event, seconds_since_first_token: float) -> None:
        self.replies.labels(event.finish_reason).inc()
        num_gaps = len(event.reply.token_ids) - (0 if event.reply.end_token else 1)
        if num_gaps > 0:
            self.per_token.observe(seconds_since_first_token / num_gaps)

    def _gauge(self, name: str, description: str, read: Callable[[], int]) -> None:
        Gauge(f"decodelab_{name}", description, registry=self.registry).set_function(read)

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"decodelab_{name}", description, labels, registry=self.registry)

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"decodelab_{name}_seconds", description, buckets=SECONDS, registry=self.registry)
