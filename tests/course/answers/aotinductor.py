import torch
from torch.export import Dim
from transformers.modeling_outputs import CausalLMOutput

from helpers.course.static_cache import StaticLayer, empty_cache


def step_by_cumsum(decoder, ids, start, cache):
    positions = torch.ones_like(ids[0]).cumsum(0) + start - 1
    return decoder(ids, [StaticLayer(*pair, positions) for pair in cache])


def step_by_loop(decoder, ids, start, cache):
    layers = []
    for index in range(len(cache)):
        positions = torch.arange(ids.size(-1), device=ids.device).add(start)
        layers.append(StaticLayer(keys=cache[index][0], values=cache[index][1], positions=positions))
    return decoder.forward(ids, layers)


def inputs_by_name(cache, max_length):
    shapes = {"ids": (None, Dim("length", max=max_length)), "start": None, "cache": [({}, {}) for _ in cache]}
    return (torch.tensor([[1, 2, 3]]), torch.tensor(1), cache), shapes


def inputs_at_full_length(cache, max_length):
    ids = torch.ones(1, max_length, dtype=torch.long)
    shapes = ({0: Dim.STATIC, 1: Dim("n", min=1, max=max_length)}, {}, [(None, None) for _ in cache])
    return (ids, torch.zeros((), dtype=torch.long), cache), shapes


def mismatches_one_by_one(manifest, here):
    found = set()
    if manifest.get("format_version") != 1:
        return {"format_version"}
    if manifest["torch_version"].split("+")[0] != here["torch_version"].split("+")[0]:
        found.add("torch_version")
    if manifest["platform"] != here["platform"]:
        found.add("platform")
    if any(feature not in here["cpu_features"] for feature in manifest["cpu_features"]):
        found.add("cpu_features")
    return found


def mismatches_by_needs(manifest, here):
    def facts(machine):
        release, *_ = machine["torch_version"].split("+")
        features = {("cpu_features", feature) for feature in machine["cpu_features"]}
        return {("torch_version", release), ("platform", machine["platform"]), *features}

    known = manifest["format_version"] == 1
    return {field for field, _ in facts(manifest) - facts(here)} if known else {"format_version"}


def guard_inputs(ids, start, manifest):
    if ids.dtype is not torch.long or ids.shape != (1, ids.numel()) or not ids.numel():
        raise ValueError("shape")
    tokens = ids[0].tolist()
    if not all(token in range(manifest["vocab_size"]) for token in tokens):
        raise ValueError("vocabulary")
    if not 0 <= start <= manifest["max_length"] - len(tokens):
        raise ValueError("length")
    return torch.tensor([tokens])


def guard_by_asserting(ids, start, manifest):
    try:
        rows, new = ids.shape
        assert rows == 1 and new and ids.dtype == torch.int64
        assert ((ids >= 0) & (ids < manifest["vocab_size"])).all()
        assert start >= 0 and start + new - 1 < manifest["max_length"]
    except AssertionError as error:
        raise ValueError("bad input") from error
    return ids.clone(memory_format=torch.contiguous_format)


def generate_by_slicing(package, manifest, prompt, max_new_tokens, stop_ids):
    cache, text, fed = empty_cache(manifest["cache_shape"]), list(prompt), 0
    for _ in range(max_new_tokens):
        logits = package(guard_inputs(torch.tensor([text[fed:]]), fed, manifest), torch.tensor(fed), cache)
        fed = len(text)
        if (token := logits[0].argmax().item()) in stop_ids:
            break
        text.append(token)
        if fed == manifest["max_length"]:
            break
    return text[len(prompt) :]


def generate_in_two_phases(package, manifest, prompt, max_new_tokens, stop_ids):
    layers, *shape = manifest["cache_shape"]
    cache = [(torch.zeros(shape), torch.zeros(shape)) for _ in range(layers)]

    def choose(tokens, start):
        return int(package(guard_inputs(torch.tensor([tokens]), start, manifest), torch.tensor(start), cache).argmax())

    reply = [choose(prompt, 0)]
    for start in range(len(prompt), min(manifest["max_length"], len(prompt) + max_new_tokens - 1)):
        if reply[-1] not in stop_ids:
            reply.append(choose(reply[-1:], start))
    return [token for token in reply if token not in stop_ids]


def forward_from_the_common_prefix(package, manifest, cache, held, input_ids):
    tokens, start = input_ids.flatten().tolist(), 0
    while start < min(len(held), len(tokens) - 1) and held[start] == tokens[start]:
        start += 1
    logits = package(guard_inputs(input_ids[:, start:], start, manifest), torch.tensor(start), cache)
    del held[start:]
    held += tokens[start:]
    return CausalLMOutput(logits=logits.view(1, 1, -1))


def forward_a_token_at_a_time(package, manifest, cache, held, input_ids):
    if input_ids[0, :-1].tolist()[: len(held)] != held:
        held.clear()
    for ids in input_ids[:, len(held) :].split(1, dim=1):
        logits = package(guard_inputs(ids, len(held), manifest), torch.tensor(len(held)), cache)
        held.append(int(ids))
    return CausalLMOutput(logits=logits.unsqueeze(0))


RIGHT = {
    "run_step": [step_by_cumsum, step_by_loop],
    "describe_inputs": [inputs_by_name, inputs_at_full_length],
    "mismatches": [mismatches_one_by_one, mismatches_by_needs],
    "guard_inputs": [guard_inputs, guard_by_asserting],
    "generate_from": [generate_by_slicing, generate_in_two_phases],
    "forward_for_generate": [forward_from_the_common_prefix, forward_a_token_at_a_time],
}
