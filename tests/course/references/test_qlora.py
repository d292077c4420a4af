"""Lesson 07's references against PEFT, bitsandbytes and transformers."""

import pytest
import torch
from torch import nn
from transformers import DataCollatorForSeq2Seq

from helpers.course.checks.qlora.reference import (
    lora_forward,
    merge_lora,
    new_adapter,
    reply_loss,
    train_step,
    training_batch,
)
from helpers.course.nf4 import NF4Linear, dequantize
from helpers.course.tiny import chatml_tokenizer, tiny_model
from helpers.course.widgets.qlora import rounding_explorer
from helpers.quant.bnb import import_bitsandbytes
from helpers.quant.lora import import_peft

EXAMPLES = [([5, 6, 2], [7, 8]), ([5], [9]), ([3, 4], [])]
RANK, ALPHA = 4, 12


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_peft(layer, **settings):
    peft = import_peft()
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=["0"], **settings)
    wrapped = peft.get_peft_model(nn.Sequential(layer), config)
    adapted = wrapped.get_base_model()[0]
    return wrapped, adapted.lora_A.default.weight, adapted.lora_B.default.weight


def test_the_frozen_layer_is_bitsandbytes():
    plain, x = nn.Linear(128, 32).requires_grad_(False), torch.randn(3, 128)
    theirs = import_bitsandbytes().nn.Linear4bit(128, 32, compress_statistics=False, quant_type="nf4")
    theirs.load_state_dict(plain.state_dict())
    theirs, ours = theirs.to("cpu"), NF4Linear(plain.weight, plain.bias, block_size=64)
    assert torch.equal(ours.weight, theirs.weight.data)
    torch.testing.assert_close(dequantize(ours), dequantize(theirs))
    torch.testing.assert_close(ours(x), theirs(x))


def test_forward_and_merge_are_pefts():
    base, x = NF4Linear(torch.randn(6, 64), torch.randn(6), block_size=64), torch.randn(2, 3, 64)
    plain = nn.Linear(64, 6)
    plain.load_state_dict({"weight": dequantize(base), "bias": base.bias})
    wrapped, A, B = with_peft(plain, init_lora_weights=False)
    torch.testing.assert_close(lora_forward(x, base, A, B, ALPHA), wrapped(x))
    torch.testing.assert_close(merge_lora(base, A, B, ALPHA).state_dict(), wrapped.merge_and_unload()[0].state_dict())


def test_a_new_adapter_is_drawn_like_pefts():
    _, their_a, their_b = with_peft(nn.Linear(2500, 6))
    A, B = new_adapter(2500, 6, RANK)
    assert torch.equal(B, their_b) and A.shape == their_a.shape
    quantiles = torch.linspace(0, 1, 5)
    torch.testing.assert_close(A.quantile(quantiles), their_a.quantile(quantiles), atol=1e-3, rtol=0)


def test_the_batch_is_padded_as_transformers_collator_pads():
    tokenizer = chatml_tokenizer()
    end = tokenizer.eos_token_id
    rows = [{"input_ids": [*p, *r, end], "labels": [-100] * len(p) + [*r, end]} for p, r in EXAMPLES]
    batch = DataCollatorForSeq2Seq(tokenizer)(rows)
    ids, labels = training_batch(EXAMPLES, end, tokenizer.pad_token_id)
    assert torch.equal(ids, batch["input_ids"]) and torch.equal(labels, batch["labels"])


def test_the_loss_is_transformers_and_needs_no_attention_mask():
    model, (ids, labels) = tiny_model(), training_batch(EXAMPLES, 2, 0)
    expected = model(ids, attention_mask=ids != 0, labels=labels).loss
    torch.testing.assert_close(reply_loss(model(ids).logits, labels), expected)


def test_each_step_descends_the_gradient_of_transformers_loss():
    model, (ids, labels) = tiny_model(), training_batch(EXAMPLES, 2, 0)
    weight = model.lm_head.weight
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(2):
        loss = model(ids, labels=labels).loss
        expected = weight - 0.1 * torch.autograd.grad(loss, weight)[0]
        assert train_step(model, optimizer, ids, labels) == pytest.approx(loss.item())
        torch.testing.assert_close(weight, expected)


def test_the_explorer_shows_that_a_small_update_changes_no_code():
    weight = dequantize(NF4Linear(torch.randn(8, 64), None, block_size=64))
    controls, view = rounding_explorer(weight, 0.005 * torch.randn(8, 64)).children
    assert ">0.00%<" in view.value
    controls.children[0].value = 100
    assert ">0.00%<" not in view.value
