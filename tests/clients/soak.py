"""Many mixed requests, a tenth of them dropped or malformed, must leave the server as they found it.

The requests go in ten equal parts. After each part the server must become idle, and its resident memory is read.
The first two readings are warm-up. Memory is flat if the median of the last three readings is under 10 MB above
the median of the third to fifth. In a soak of 5,000 requests, that limit is 4 kB a request.
"""

import json
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPException
from statistics import median

from prometheus_client.parser import text_string_to_metric_families

from helpers import load
from helpers.bench.http_client import HOST
from tests.clients import traffic
from tests.clients.support import our_server

NUM_CLIENTS, NUM_PARTS, NUM_COMPARED = 16, 10, 100
MAX_GROWTH_MB = 10
GAUGES = ["decodelab_requests_running", "decodelab_requests_waiting", "decodelab_kv_blocks_in_use"]


def check(model, count):
    calls = list(traffic.calls(count))
    outcomes, megabytes = [], []
    # The cache is small, so that it fills during the warm-up and blocks are evicted from then on.
    with our_server(model, "--cache-tokens", 2048) as server, ThreadPoolExecutor(NUM_CLIENTS) as clients:
        for part in range(NUM_PARTS):
            some = calls[part * count // NUM_PARTS : (part + 1) * count // NUM_PARTS]
            outcomes += clients.map(partial(send, server.port), some)
            held = wait_until_idle(server.port)
            megabytes.append(server.process.memory_info().rss / 1e6)
            print(f"After {len(outcomes):,} requests: {megabytes[-1]:.1f} MB, {held}", flush=True)
            if any(held.values()):
                return [f"The server has no client, but /metrics shows {held}."]
    results = list(zip(calls, outcomes, strict=True))
    for (kind, status), number in sorted(Counter((call.kind, str(status)) for call, (status, _) in results).items()):
        print(f"{number:6,} {kind}: {status}")
    failures = [
        f"{call.payload!r:.300} ({call.kind}) got {status}: {content!r:.300}"
        for call, (status, content) in results
        if not is_expected(call, status, content)
    ]
    growth = median(megabytes[-3:]) - median(megabytes[2:5])
    print(f"Memory grew by {growth:.1f} MB, and the limit is {MAX_GROWTH_MB} MB.")
    if growth >= MAX_GROWTH_MB:
        failures.append("Memory is not flat.")
    replies = [(call, content) for call, (status, content) in results if call.kind == "whole" and status == 200]
    return failures + compare_with_generate(model, replies[:: max(1, len(replies) // NUM_COMPARED)])


def send(port, call):
    """Return the status, and the content that was read."""
    try:
        with closing(HTTPConnection(HOST, port, timeout=300)) as connection:
            headers = {"Content-Type": "application/json", "Content-Length": len(call.payload)}
            sent = call.payload[: len(call.payload) // 2] if call.kind == "during the body" else call.payload
            connection.request("POST", call.path, sent, headers)
            if call.kind == "after a wait":
                time.sleep(call.wait_seconds)
            if call.kind in ("during the body", "after the body", "after a wait"):
                return "not read", b""
            with connection.getresponse() as response:
                if call.kind in ("whole", "malformed"):
                    return response.status, response.read()
                num_lines = 6 if call.kind == "after three events" else 0
                return response.status, b"".join(response.readline() for _ in range(num_lines))
    except (OSError, HTTPException) as error:
        return "no answer", repr(error)


def is_expected(call, status, content):
    if call.kind == "malformed":
        return status in (400, 404, 413) and bool(json.loads(content)["error"]["message"])
    if call.kind != "whole" or status != 200:
        return call.kind != "whole" and status in (200, "not read")
    endings = [choice for choice in choices(content) if choice["finish_reason"]]
    return len(endings) == len(call.solo["prompts"]) and content.endswith((b"}", b"data: [DONE]\n\n"))


def choices(content):
    """Return the choices of a whole reply, or of every event of a stream."""
    documents = [line.removeprefix(b"data: ") for line in content.splitlines() if line.endswith(b"}")]
    return [choice for document in documents for choice in json.loads(document).get("choices", [])]


def wait_until_idle(port):
    for _ in range(100):
        with closing(HTTPConnection(HOST, port, timeout=300)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        values = {sample.name: sample.value for family in families for sample in family.samples}
        held = {name.removeprefix("decodelab_"): int(values[name]) for name in GAUGES}
        if not any(held.values()):
            break
        time.sleep(0.1)
    return held


def compare_with_generate(model, replies):
    lm = load(model, device="cpu", dtype="float32", fast=True)
    failures = []
    for call, content in replies:
        served = defaultdict(str)
        for choice in choices(content):
            message = choice.get("message") or choice.get("delta") or {}
            served[choice["index"]] += choice.get("text") or message.get("content") or ""
        body = json.loads(call.payload)
        echoed = body["prompt"] if body.get("echo") else ""
        lm.backend.forget_prefixes()
        expected = [echoed + completion.text for completion in lm.generate(**call.solo, batch_size=1)]
        if served != dict(enumerate(expected)):
            failures.append(f"{body} got {dict(served)}, and generate gives {expected}.")
    print(f"{len(replies) - len(failures)} of {len(replies)} sampled replies equal those of generate.")
    return failures
