"""Lesson 10's right answers."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.export import Dim
from transformers.modeling_outputs import CausalLMOutput

from helpers.course.short_decoder import ShortDecoder
from helpers.course.static_cache import Cache, StaticLayer, empty_cache

Manifest = dict[str, Any]


def run_step(
    decoder: ShortDecoder, ids: Int[Tensor, "1 new"], start: Int[Tensor, ""], cache: Cache
) -> Float[Tensor, "1 vocab"]:
    positions = start + torch.arange(ids.shape[1])
    return decoder(ids, [StaticLayer(keys, values, positions) for keys, values in cache])


def describe_inputs(cache: Cache, max_length: int) -> tuple[Any, Any]:
    example = (torch.zeros(1, 2, dtype=torch.int64), torch.tensor(0), cache)
    return example, ({1: Dim("new", min=1, max=max_length)}, None, [(None, None)] * len(cache))


def mismatches(manifest: Manifest, here: Manifest) -> set[str]:
    if manifest["format_version"] != 1:
        return {"format_version"}
    fits = {
        "torch_version": manifest["torch_version"].partition("+")[0] == here["torch_version"].partition("+")[0],
        "platform": manifest["platform"] == here["platform"],
        "cpu_features": set(manifest["cpu_features"]) <= set(here["cpu_features"]),
    }
    return {field for field, fit in fits.items() if not fit}


def guard_inputs(ids: Tensor, start: int, manifest: Manifest) -> Int[Tensor, "1 new"]:
    if ids.dtype != torch.int64 or ids.ndim != 2 or ids.shape[0] != 1 or ids.shape[1] == 0:
        raise ValueError(f"ids must be one row of int64, and not {ids.dtype} {list(ids.shape)}.")
    if ids.min() < 0 or ids.max() >= manifest["vocab_size"]:
        raise ValueError(f"Token ids must be from 0 to {manifest['vocab_size'] - 1}.")
    if start < 0 or start + ids.shape[1] > manifest["max_length"]:
        raise ValueError(f"{ids.shape[1]} tokens from position {start} don't fit in {manifest['max_length']} slots.")
    return ids.contiguous()


def generate_from(
    package: Any, manifest: Manifest, prompt: list[int], max_new_tokens: int, stop_ids: set[int]
) -> list[int]:
    cache = empty_cache(manifest["cache_shape"])
    reply: list[int] = []
    unfed, start = prompt, 0
    while len(reply) < max_new_tokens and start < manifest["max_length"]:
        ids = guard_inputs(torch.tensor([unfed]), start, manifest)
        token = int(package(ids, torch.tensor(start), cache).argmax())
        if token in stop_ids:
            break
        reply.append(token)
        unfed, start = [token], start + len(unfed)
    return reply


def forward_for_generate(
    package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Int[Tensor, "1 seq"]
) -> CausalLMOutput:
    tokens = input_ids[0].tolist()
    start = len(held) if len(held) < len(tokens) and tokens[: len(held)] == held else 0
    logits = package(guard_inputs(input_ids[:, start:], start, manifest), torch.tensor(start), cache)
    held[:] = tokens
    return CausalLMOutput(logits=logits[:, None])
