import timeit

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from helpers.course.checks.speed_limit import cases, reference
from helpers.course.short_decoder import ShortDecoder
from helpers.course.static_cache import StaticLayer, cache_shape, empty_cache, static_attention
from helpers.course.tiny import tiny_model


def test_timing_agrees_with_timeit_on_a_fake_clock():
    ours, theirs = (cases._Device([30.0, 2.0, 10.0, 3.0]) for _ in range(2))
    samples = timeit.repeat(lambda: (theirs.action(), theirs.wait()), timer=theirs.clock, repeat=4, number=1)
    assert reference.median_seconds(ours.action, 3, ours.clock, ours.wait) == sorted(samples[1:])[1]


@pytest.mark.parametrize("tied", [False, True])
def test_bytes_and_operations_agree_with_torchs_count(tied):
    model = tiny_model(tie_word_embeddings=tied)
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([[3]]))
    size = reference.bytes_read(model)
    assert reference.speed_limit(size / 4, size, 1, 1e30, counter.get_total_flops()) == pytest.approx(1, rel=0.02)


def test_static_decoding_gives_transformers_tokens():
    model, prompt = tiny_model(), torch.tensor([[3, 7, 1], [4, 1, 9]])
    decoder, cache = ShortDecoder(model, static_attention), empty_cache(cache_shape(model.config, 12, batch=2))
    decoder(prompt[:, :2], [StaticLayer(*pair, torch.arange(2)) for pair in cache])
    tokens, position = prompt[:, 2:], torch.tensor([2])
    for expected in model.generate(prompt, max_new_tokens=6).T[3:]:
        tokens, position = reference.decode_step(decoder, tokens, position, cache, -1)
        assert torch.equal(tokens[:, 0], expected)
