import hashlib
import heapq
import io
import json
import random
import re
from collections import defaultdict
from itertools import chain, count, zip_longest


def shard_by_remainder(rows, rank, world_size):
    return [row for place, row in enumerate(rows) if place % world_size == rank]


def shard_by_dealing(rows, rank, world_size):
    hands = [[] for _ in range(world_size)]
    for place, row in enumerate(rows):
        hands[place % world_size].append(row)
    return hands[rank]


def gather_by_slices(shards):
    answers = [None] * sum(map(len, shards))
    for rank, shard in enumerate(shards):
        answers[rank :: len(shards)] = shard
    return answers


def gather_by_turns(shards):
    return [answer for answer in chain(*zip_longest(*shards)) if answer is not None]


def copies_by_looking_back(prompts):
    return [prompts[:row].count(prompt) for row, prompt in enumerate(prompts)]


def copies_by_counters(prompts):
    counters = defaultdict(count)
    return [next(counters[str(prompt)]) for prompt in prompts]


def seed_by_sha(seed, prompt, copies_before):
    return int(hashlib.sha256(json.dumps([seed, prompt, copies_before]).encode()).hexdigest()[:16], 16)


def seed_by_random(seed, prompt, copies_before):
    return random.Random(f"{seed}/{prompt}/{copies_before}").getrandbits(63)


def seed_by_hash_of_numbers(seed, prompt, copies_before):
    return hash((seed, tuple(prompt), copies_before)) % 2**64


def order_by_heap(arrivals):
    heap, written = [], 0
    for arrival in arrivals:
        heapq.heappush(heap, arrival)
        while heap and heap[0][0] == written:
            yield heapq.heappop(heap)[1]
            written += 1


def order_by_pulling(arrivals):
    arrivals, seen = iter(arrivals), {}
    for row in count():
        while row not in seen:
            if (arrival := next(arrivals, None)) is None:
                return
            seen.update([arrival])
        yield seen[row]


def left_by_reading_lines(count, logs):
    left = set(range(count))
    for log in logs:
        left -= {json.loads(line)["row"] for line in io.StringIO(log) if line.endswith("\n")}
    return sorted(left)


def left_by_regex(count, logs):
    done = [json.loads(line)["row"] for log in logs for line in re.findall(".*\n", log)]
    return [row for row in range(count) if row not in done]


RIGHT = {
    "shard": [shard_by_remainder, shard_by_dealing],
    "gather": [gather_by_slices, gather_by_turns],
    "count_copies": [copies_by_looking_back, copies_by_counters],
    "request_seed": [seed_by_sha, seed_by_random, seed_by_hash_of_numbers],
    "in_order": [order_by_heap, order_by_pulling],
    "rows_left": [left_by_reading_lines, left_by_regex],
}
