"""Lesson 16's references against torch, transformers and gptqmodel's checkpoints, and its meter against arithmetic."""

import math

import pytest
import torch
from torch.nn import functional as F

import helpers
from helpers.course.checking.checker import exercises_of
from helpers.course.checking.judge import judge
from helpers.course.checks.decoding_kernels.props import paged
from helpers.course.checks.decoding_kernels.reference import (
    int4_product,
    merge_splits,
    online_softmax,
    paged_attention,
    summarize,
    tiled_attention,
)
from helpers.course.decoding_kernels import PagedBatch, bytes_moved, four_bit_copy, multiplying_with
from helpers.course.tiny import tiny_model
from helpers.course.widgets.decoding_kernels import softmax_explorer, tile_explorer
from helpers.quant.gptq.linear import gptq_layers
from helpers.quant.gptq.packing import pack, unpack
from tests.course.kernel_cells import defined
from tests.quant.support import CHECKPOINTS, error_from_expected


def noise(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def sdpa(queries, keys, values):
    return F.scaled_dot_product_attention(queries[None], keys[None], values[None])[0]


@pytest.mark.parametrize("level", [-500, 0, 500])
@pytest.mark.parametrize("tile_size", [1, 7, 64])
def test_online_softmax_leads_to_torchs_softmax(level, tile_size):
    scores = 10 * noise(50)[0] + level
    maximum, total = online_softmax(scores, tile_size)
    torch.testing.assert_close((scores - maximum).exp() / total, scores.softmax(dim=0))


@pytest.mark.parametrize("tile_size", [1, 7, 64])
def test_tiled_attention_equals_sdpa(tile_size):
    heads = noise((3, 8), (50, 8), (50, 8))
    torch.testing.assert_close(tiled_attention(*heads, tile_size), sdpa(*heads))


@pytest.mark.parametrize("blocks_in_a_split", [1, 2, 6])
def test_merged_splits_of_a_poisoned_pool_equal_sdpa(blocks_in_a_split):
    heads = noise((3, 8), (14, 8), (14, 8))
    *tensors, table, length, size = paged(*heads, [6, 1, 4, 0, 2, 5], 4)
    summaries = [
        paged_attention(*tensors, table[entry:], min(blocks_in_a_split * size, max(0, length - entry * size)), size)
        for entry in range(0, len(table), blocks_in_a_split)
    ]
    torch.testing.assert_close(merge_splits(*map(torch.stack, zip(*summaries, strict=True))), sdpa(*heads))


@pytest.mark.parametrize("name", ["w4_g32_act_asym", "w4_g32_act_asym_v2", "w4_g32_zero0"])
def test_int4_product_gives_gptqmodels_logits(name):
    model, orders = helpers.load_gptq(CHECKPOINTS / name, "fp32", device="cpu"), {}
    for layer in gptq_layers(model).values():  # Sort the inputs, so that each group's inputs are neighbours.
        order = layer.g_idx.argsort(stable=True)
        layer.qweight = pack(unpack(layer.qweight, 4)[order], 4)
        orders[layer.qweight] = order
    with multiplying_with(model, lambda x, qweight, *rest: int4_product(x[:, orders[qweight]], qweight, *rest)):
        assert error_from_expected(model, name) < 1e-2


def test_a_four_bit_copy_is_near_its_model_and_leaves_it_alone():
    model, ids = tiny_model(), torch.tensor([[3, 7, 4]])
    before = model(ids).logits
    copy = four_bit_copy(model, group_size=8)
    assert len(gptq_layers(copy)) == 7 * model.config.num_hidden_layers and not gptq_layers(model)
    assert 0 < (copy(ids).logits - before).norm() / before.norm() < 0.5


def in_place(queries, key_pool, value_pool, tables, lengths):
    results = []
    for own, table, length in zip(queries, tables, lengths, strict=True):
        for kv_head in zip(own, key_pool, value_pool, strict=True):
            _, total, weighted = paged_attention(*kv_head, table, length, 4)
            results.append(weighted / total[:, None])
    return torch.stack(results)


def test_a_paged_batch_gives_transformers_tokens():
    model, prompts = tiny_model(), [[3, 7, 4, 9, 1, 8, 2, 6, 5], [5, 2]]
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
    expected = [model.generate(torch.tensor([prompt]), **options)[0, -5:].tolist() for prompt in prompts]
    assert PagedBatch(model, prompts, steps=5, block_size=4).decode(in_place, unused=math.nan) == expected


@pytest.mark.parametrize(
    ("function", "on_chip", "numbers"),
    [
        (lambda x: x[2:].T, 0, 0),
        (lambda x: x @ x[0], 0, 40 + 4 + 10),
        (lambda x: x[[1, 1, 2]].sum(), 0, 12 + 12 + 12 + 1),
        (lambda x: x[[1, 1, 2]].sum(), 48, 12 + 1),
        (lambda x: x[[1, 1, 2]].sum(), 47, 12 + 12 + 12 + 1),
        (lambda x: torch.zeros_like(x).add_(x), 0, 40 + 3 * 40),
        (lambda x: x[0].half().to(x), 0, 4 + 2 + 2 + 4),
        (lambda x: x.__setitem__(0, x[1]), 0, 4 + 4),
    ],
)
def test_bytes_moved(function, on_chip, numbers):
    assert bytes_moved(function, torch.ones(10, 4), on_chip=on_chip) == 4 * numbers


def copied_block_by_block(queries, key_pool, value_pool, table, length, block_size):
    copies = torch.empty(2, length, queries.shape[1])
    for position in range(length):
        slot = table[position // block_size] * block_size + position % block_size
        copies[0, position], copies[1, position] = key_pool[slot], value_pool[slot]
    return summarize(queries, [copies] if length else [])


def peeks_at_every_block(queries, key_pool, value_pool, table, length, block_size):
    for block in table[math.ceil(length / block_size) :]:
        key_pool[block * block_size].sum()
    return paged_attention(queries, key_pool, value_pool, table, length, block_size)


def by_a_list(scores, tile_size):
    return online_softmax(torch.tensor(scores.tolist()), tile_size)


@pytest.mark.parametrize(
    ("name", "answer", "complaint"),
    [
        ("paged_attention", copied_block_by_block, "far larger than a tile"),
        ("paged_attention", peeks_at_every_block, "none of the request's tokens"),
        ("online_softmax", by_a_list, "several tiles in one operation"),
    ],
)
def test_right_values_that_break_the_rule_of_tiles_are_refused(name, answer, complaint):
    exercises = exercises_of("16_decoding_kernels")
    assert complaint in judge(exercises[name], answer, exercises).detail


AT_ONCE = """
def online_softmax(scores, tile_size):
    first = scores[:tile_size].max()
    maximum = scores.max().maximum(first)
    return maximum, (scores - maximum).exp().sum()
"""


def test_the_learner_is_shown_the_line_that_breaks_the_rule():
    exercises, answer = exercises_of("16_decoding_kernels"), defined("online_softmax", AT_ONCE)
    detail = judge(exercises["online_softmax"], answer, exercises, answer.__globals__).detail
    assert "stopped at line 4:\n  maximum = scores.max().maximum(first)" in detail


def test_the_softmax_explorer_shows_what_the_lesson_says():
    controls, view = softmax_explorer().children
    tiles, order, corrects = controls.children
    assert "1.37 × 0.135 + 1.37 = 1.55" in view.value and "add up to 1.00" in view.value
    tiles.value, corrects.value = 4, False
    assert "add up to 1.00" not in view.value
    order.value = "falling"
    assert "add up to 1.00" in view.value


def test_the_tile_explorer_shows_what_the_lesson_says():
    controls, view = tile_explorer(paged_attention).children
    turn, most_blocks = controls.children
    turn.value = 2
    assert "11 of 21" in view.value and "1 of 2." in view.value
    most_blocks.value = 2
    assert "21 of 21" in view.value and "2 of 4." in view.value
