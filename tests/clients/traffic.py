"""The soak's seeded requests. The prompts are lesson 17's questions, which a model wrote."""

import json
import random
from typing import NamedTuple

from helpers.course.scoring.questions import quiz

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MOMENTS = ["during the body", "after the body", "after a wait", "after the headers", "after three events"]
"""When a client hangs up."""
BAD_BYTES = [b"", b"{", b"[]", b"\xff\xfe", b'{"prompt": "a", "temperature": NaN}', b"[" * 5000]
BAD_FIELDS = [
    {"no_such_field": 1},
    {"model": "no such model"},
    {"max_tokens": -1},
    {"max_tokens": "many"},
    {"temperature": -1},
    {"n": 10**6},
    {"stop": [7]},
    {"regex": "("},
    {"logit_bias": {"99999999": 1}},
    {"prompt": [10**9], "messages": []},
    {"prompt": None, "messages": [{"role": "user"}]},
]


class Call(NamedTuple):
    kind: str
    """"whole", "malformed", or one of MOMENTS."""
    path: str
    payload: bytes
    solo: dict | None = None
    """The arguments of `generate` that must give the same replies."""
    wait_seconds: float = 0.0


def calls(count):
    rng, prompts = random.Random(0), [question.prompt.rstrip() for question in quiz()]
    for index in range(count):
        path, body, solo = mixed_request(rng, rng.choice(prompts), index)
        if index % 20 == 9:
            yield dropped(rng, MOMENTS[index // 20 % len(MOMENTS)], path, body)
        elif index % 20 == 19:
            yield Call("malformed", path, malformed(rng, body))
        else:
            yield Call("whole", path, json.dumps(body).encode(), solo)


def mixed_request(rng, text, index):
    """Return the path and body of a request, and the same request as the arguments of `generate`."""
    is_chat = rng.random() < 0.3
    prompt = [{"role": "user", "content": text}] if is_chat else text
    shared = {"temperature": rng.choice([0, 0.8]), "seed": index}
    limit, n = rng.randint(1, 5), rng.choices([1, 2, 3], [18, 1, 1])[0]
    body = {"messages" if is_chat else "prompt": prompt, "max_tokens": limit, "n": n, "stream": rng.random() < 0.5}
    solo = {"prompts": [prompt] * n, "max_new_tokens": limit}
    if rng.random() < 0.2:
        body |= {"logprobs": True, "top_logprobs": 2} if is_chat else {"logprobs": 2}
    if rng.random() < 0.2:
        shared["presence_penalty"] = 1.5
    if not is_chat and rng.random() < 0.15:
        body["echo"] = True
    if is_chat and rng.random() < 0.3:
        # Each schema is new, so a cache of grammars that never evicts would show as growth.
        schema = {"type": "object", "properties": {f"a{index}": {"type": "boolean"}}, "required": [f"a{index}"]}
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        solo["schema"] = schema
    elif rng.random() < 0.3:
        shared["stop"] = [".", " the", "e "]
    return CHAT if is_chat else COMPLETIONS, body | shared, solo | shared


def dropped(rng, moment, path, body):
    """Ask for a long reply, so that the request is still running when its client hangs up."""
    body = {name: value for name, value in body.items() if name not in ("stop", "response_format")}
    body |= {"max_tokens": 100, "ignore_eos": True}
    if moment in ("after the headers", "after three events"):
        body["stream"] = True
    return Call(moment, path, json.dumps(body).encode(), wait_seconds=rng.uniform(0, 0.3))


def malformed(rng, body):
    if rng.random() < 0.3:
        return rng.choice(BAD_BYTES)
    unused = "prompt" if "messages" in body else "messages"
    broken = body | rng.choice(BAD_FIELDS)
    return json.dumps({name: value for name, value in broken.items() if name != unused}).encode()
