import pytest
import torch

import helpers
from helpers.decoding.padding import left_pad
from tests.backends.support import fast, random_tokens, variant


class Collector:
    def __init__(self):
        self.tokens, self.ended = [], False

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()

    def end(self):
        self.ended = True


@pytest.fixture
def models():
    model = variant("qwen2")
    return fast(model).as_transformers(), model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eos_token_id": list(range(5, 15))},
        {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"num_beams": 3},
        {"use_cache": False},
    ],
)
def test_generate_agrees_on_a_left_padded_batch(models, options):
    ids, mask = left_pad([[3], random_tokens(20), [0, 4, 0]], 0)
    outputs = []
    for model in models:
        torch.manual_seed(0)
        outputs.append(model.generate(ids, attention_mask=mask, max_new_tokens=12, pad_token_id=0, **options))
    assert torch.equal(*outputs)


def test_streams_and_feeds_each_token_once(models, monkeypatch):
    ours, theirs = models
    ids, streamer, fed, step = torch.tensor([[1, 2, 3]]), Collector(), [], ours.backend.step
    monkeypatch.setattr(ours.backend, "step", lambda pool, batch: fed.append(len(batch.tokens)) or step(pool, batch))
    ours.generate(ids, max_new_tokens=4, streamer=streamer)
    assert streamer.ended and streamer.tokens == theirs.generate(ids, max_new_tokens=4)[0].tolist()
    assert fed == [3, 1, 1, 1]


def test_a_plain_call_gives_every_position(models):
    ids = torch.tensor([random_tokens(9), random_tokens(9, seed=1)])
    torch.testing.assert_close(*(model(ids).logits for model in models), atol=1e-3, rtol=0)


@pytest.mark.parametrize("option", ["past_key_values", "prompt_lookup_num_tokens"])
def test_what_needs_a_transformers_cache_is_refused(models, option):
    with pytest.raises(helpers.UsageError, match=f"leave {option} out"):
        models[0].generate(torch.tensor([[1]]), **{option: 3})


def test_it_cannot_be_saved_as_a_checkpoint(models, tmp_path):
    with pytest.raises(helpers.UsageError, match="without fast=True"):
        models[0].save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
