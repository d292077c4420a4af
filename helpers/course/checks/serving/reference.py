"""Lesson 19's right answers."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

Latencies = tuple[float, float, float]
Chunks = Iterable[dict[str, Any]]
Send = Callable[[str], None]
Abort = Callable[[], None]


def latencies(arrival: float, token_times: list[float]) -> Latencies:
    """Return the time to first token, the time per output token, and the longest gap."""
    gaps = [later - earlier for earlier, later in pairwise(token_times)]
    return token_times[0] - arrival, sum(gaps) / len(gaps), max(gaps)


def share_budget(uncached: list[int], budget: int) -> list[int]:
    """Return how many tokens each running request feeds in this step."""
    spare = budget - len(uncached)
    counts = []
    for wanted in uncached:
        extra = min(wanted - 1, spare)
        counts.append(1 + extra)
        spare -= extra
    return counts


def full_blocks(tokens: list[int], block_size: int) -> list[tuple[int, ...]]:
    starts = range(0, len(tokens) - block_size + 1, block_size)
    return [tuple(tokens[start : start + block_size]) for start in starts]


def block_hashes(tokens: list[int], block_size: int) -> list[int]:
    """Return a hash for each full block. Blocks with equal hashes hold equal keys and values."""
    hashes, previous = [], 0
    for block in full_blocks(tokens, block_size):
        previous = hash((previous, block))
        hashes.append(previous)
    return hashes


class PrefixCache:
    """Keeps at most `max_blocks` blocks, and evicts the least recently used first."""

    def __init__(self, max_blocks: int) -> None:
        self.max_blocks = max_blocks
        self.blocks: dict[int, Any] = {}  # The next block to evict comes first.

    def lookup(self, hashes: list[int]) -> list[Any]:
        found = self.leading_blocks(hashes)
        self.use(hashes[: len(found)], found)
        return found

    def store(self, hashes: list[int], blocks: list[Any]) -> None:
        self.use(hashes, blocks)
        self.evict()

    def leading_blocks(self, hashes: list[int]) -> list[Any]:
        found = []
        for block_hash in hashes:
            if block_hash not in self.blocks:
                break
            found.append(self.blocks[block_hash])
        return found

    def use(self, hashes: list[int], blocks: list[Any]) -> None:
        for block_hash, block in zip(reversed(hashes), reversed(blocks), strict=True):
            self.blocks.pop(block_hash, None)
            self.blocks[block_hash] = block

    def evict(self) -> None:
        while len(self.blocks) > self.max_blocks:
            del self.blocks[next(iter(self.blocks))]


def percentile(values: list[float], p: int) -> float:
    """Return the smallest of the values that at least `p` percent of them don't exceed."""
    rank = math.ceil(p * len(values) / 100)
    return sorted(values)[rank - 1]


def goodput(results: list[Latencies | None], max_ttft: float, max_gap: float, seconds: float) -> float:
    """Return how many requests a second were served within both limits."""
    served = [result for result in results if result is not None]
    return sum(ttft <= max_ttft and gap <= max_gap for ttft, _, gap in served) / seconds


def sse_event(data: str) -> bytes:
    """Return the bytes of one server-sent event that carries `data`."""
    lines = [f"data: {line}\n" for line in data.split("\n")]
    return ("".join(lines) + "\n").encode()


def event_data(event: bytes) -> str:
    return "\n".join(line.removeprefix("data: ") for line in event.decode().split("\n"))


def whole_events(reads: Iterable[bytes]) -> Iterator[bytes]:
    unread = b""
    for read in reads:
        *events, unread = (unread + read).split(b"\n\n")
        yield from events


def read_events(reads: Iterable[bytes]) -> Iterator[str]:
    """Yield the data of each event, as soon as the event is complete."""
    for event in whole_events(reads):
        yield event_data(event)


def stream_reply(chunks: Chunks, send: Send, abort: Abort) -> None:
    """Send a reply to its client, and never leave its request running."""
    try:
        for chunk in chunks:
            send(json.dumps(chunk))
        send("[DONE]")
    except ConnectionError:
        pass
    finally:
        abort()
