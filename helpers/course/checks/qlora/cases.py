"""Lesson 07's exercises: what an answer is run on, and how it is observed."""

import math
import random
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from helpers.course.checking import Case, Exercise, require, require_tensor, strictly, unwatched
from helpers.course.checks import props
from helpers.course.checks.qlora import mistakes
from helpers.course.checks.qlora.reference import (
    IGNORE,
    Examples,
    Pair,
    lora_forward,
    merge_lora,
    new_adapter,
    reply_loss,
    train_step,
    training_batch,
)
from helpers.course.nf4 import NF4Linear, dequantize
from helpers.course.tiny import tiny_model


def _two_tensors(result: Any, names: str) -> Pair:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    require(is_pair and all(isinstance(part, Tensor) for part in result), f"Return two tensors: {names}.")
    return result[0], result[1]


def _adapted_layer(rng: random.Random, inputs: int, outputs: int, rank: int, bias: bool, size: float = 1.0) -> Case:
    """A 4-bit layer, an adapter whose B is about `size`, and an alpha that is not the rank."""
    generator = props.generator(rng)

    def numbers(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).round(decimals=1)

    base = NF4Linear(numbers(outputs, inputs) + 0.03, numbers(outputs) + 0.03 if bias else None, block_size=inputs)
    return base, numbers(rank, inputs), size * numbers(outputs, rank), rank * rng.choice([0.5, 2.0, 4.0])


def _show_layer(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> dict[str, Any]:
    return {"base, dequantized": dequantize(base), "base.bias": base.bias, "A": A, "B": B, "alpha": alpha}


# lora_forward


class _Shapes(TorchFunctionMode):
    """Collects the shape of every tensor that is made."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[int, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.requires_grad:  # The base's own weights need none.
            self.seen.append(tuple(result.shape))
        return result


def _observe_forward(answer: Callable[..., Any], x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Any:
    x, A, B = (leaf.requires_grad_() for leaf in (x, A, B))
    with _Shapes() as shapes:
        result = answer(x, base, A, B, alpha)
    result = require_tensor(result, [*x.shape[:-1], len(B)])
    require(result.requires_grad, "No gradient can flow through the result. Was it detached, or made under no_grad?")
    gradients = torch.autograd.grad(result.sum(), [x, A, B], materialize_grads=True)
    full = (base.out_features, base.in_features)
    return {
        "result": result.detach(),
        **{f"gradient for {name}": gradient for name, gradient in zip("xAB", gradients, strict=True)},
        "use of an [out, in] matrix": full in shapes.seen or full[::-1] in shapes.seen,
    }


def _forward_case(rng: random.Random, batch: list[int], inputs: int, outputs: int, rank: int) -> Case:
    """`inputs` and `outputs` differ from every other size, so that only a full matrix has the shape of one."""
    x = torch.randn(*batch, inputs, generator=props.generator(rng)).round(decimals=1)
    return x, *_adapted_layer(rng, inputs, outputs, rank, bias=rng.random() < 0.5)


def _draw_forward(rng: random.Random) -> Case:
    batch = rng.choice([[], [2], [1, 3], [2, 2]])
    return _forward_case(rng, batch, rng.choice([6, 8]), rng.choice([5, 7]), rng.randint(1, 3))


LORA_FORWARD = Exercise(
    reference=lora_forward,
    examples=[
        _forward_case(random.Random(seed), batch, 4, 3, rank)
        for seed, (batch, rank) in enumerate([([], 1), ([], 2), ([2], 2), ([1, 2], 2)])
    ],
    draw=_draw_forward,
    run=_observe_forward,
    shown=lambda x, *layer: {"x": x, **_show_layer(*layer)},
    note="The gradients are those of the sum of the result.",
    mistakes=mistakes.for_lora_forward,
)


# new_adapter


def _spread(matrix: Tensor, bound: float) -> str:
    """Describe at least 128 values, in words that every uniform draw within the bound shares."""
    low, high = matrix.min().item() / bound, matrix.max().item() / bound
    if low == high:
        return "all zeros" if low == 0 else "all the same"
    if max(-low, high) > 1.01:
        return "random, and past the bound"
    return "random, from -bound to bound" if min(-low, high) > 0.7 else "random, over only part of the range"


def _observe_start(answer: Callable[..., Any], in_features: int, out_features: int, rank: int) -> dict[str, Any]:
    A, B = _two_tensors(answer(in_features, out_features, rank), "A, and then B")
    require_tensor(A, [rank, in_features], "A")
    require_tensor(B, [out_features, rank], "B")
    require(A.dtype == B.dtype == torch.float32, "Keep A and B in fp32: in 16 bits a small update is rounded away.")
    for name, matrix in {"A": A, "B": B}.items():
        require(
            isinstance(matrix, nn.Parameter),
            f"{name} is a plain tensor, which an optimizer would never find among a module's parameters. Wrap it in "
            "`nn.Parameter` as the last step, since arithmetic on a parameter gives a plain tensor again.",
        )
        require(matrix.requires_grad, f"{name} is to be trained, so it may not have `requires_grad=False`.")
    return {"A": _spread(A, 1 / math.sqrt(in_features)), "B": "not all zeros" if B.any() else "all zeros"}


NEW_ADAPTER = Exercise(
    reference=new_adapter,
    examples=[(64, 16, 2), (36, 144, 4)],
    draw=lambda rng: (rng.randint(64, 300), rng.randint(9, 300), rng.randint(2, 8)),
    run=_observe_start,
    note="The bound is 1 / sqrt(in_features).",
    mistakes=mistakes.for_new_adapter,
)


# training_batch


def _observe_batch(answer: Callable[..., Any], examples: Examples, end_id: int, pad_id: int) -> dict[str, Any]:
    ids, labels = _two_tensors(answer(examples, end_id, pad_id), "the ids, and then the labels")
    for name, dtype in {"ids": ids.dtype, "labels": labels.dtype}.items():
        require(dtype == torch.int64, f"The {name} should be torch.int64, and yours are {dtype}.")
    return {"ids": ids, "labels": labels}


def _draw_examples(rng: random.Random) -> Case:
    examples = [(props.token_ids(rng, 1, 4), props.token_ids(rng, 0, 4)) for _ in range(rng.randint(1, 4))]
    end_id = rng.randrange(props.VOCAB)
    return examples, end_id, rng.choice([end_id, rng.randrange(props.VOCAB)])


_TWO_EXAMPLES = [([5, 6], [7, 8]), ([5], [9])]

TRAINING_BATCH = Exercise(
    reference=training_batch,
    examples=[
        ([([5, 6], [7])], 2, 0),
        (_TWO_EXAMPLES, 2, 0),
        (_TWO_EXAMPLES, 2, 2),
        ([([5], []), ([2], [0])], 2, 0),
        ([([5, 6], [7]), ([5], [8, 9])], 2, 0),
    ],
    draw=_draw_examples,
    run=_observe_batch,
    mistakes=mistakes.for_training_batch,
)


# reply_loss


def _observe_loss(answer: Callable[..., Any], logits: Tensor, labels: Tensor) -> dict[str, Any]:
    loss = require_tensor(answer(logits.requires_grad_(), labels), [], "The loss")
    return {"loss": loss.item(), "loss has a gradient": loss.requires_grad}


def _loss_case(rng: random.Random, labels: Tensor, vocab: int) -> Case:
    return (2 * torch.randn(*labels.shape, vocab, generator=props.generator(rng))).round(decimals=1), labels


def _draw_batch(rng: random.Random) -> Pair:
    return training_batch(*_draw_examples(rng))


REPLY_LOSS = Exercise(
    reference=reply_loss,
    examples=[
        (torch.tensor([[[0.75, 0.25], [0.5, 0.5], [0.1, 0.9]]]).log(), torch.tensor([[IGNORE, 1, 0]])),
        _loss_case(random.Random(0), torch.tensor([[IGNORE, IGNORE, 2]]), 3),
        _loss_case(random.Random(1), torch.tensor([[IGNORE, 1, 2], [IGNORE, 0, IGNORE]]), 3),
    ],
    draw=lambda rng: _loss_case(rng, _draw_batch(rng)[1], props.VOCAB),
    run=_observe_loss,
    mistakes=mistakes.for_reply_loss,
    forbids=["ForCausalLMLoss"],
)


# train_step


class _Adapted(nn.Module):
    def __init__(self, base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> None:
        super().__init__()
        self.base, self.A, self.B, self.alpha = base, nn.Parameter(A), nn.Parameter(B), alpha

    def forward(self, x: Tensor) -> Tensor:
        return lora_forward(x, self.base, self.A, self.B, self.alpha)


@cache
def _qlora_model() -> Any:
    """A frozen one-layer Llama, with an adapter over one layer that is in 4 bits."""
    model = tiny_model("llama", props.VOCAB, num_hidden_layers=1).requires_grad_(False)
    mlp = model.model.layers[0].mlp
    base = NF4Linear(mlp.down_proj.weight, None, block_size=64)
    A = torch.randn(2, base.in_features, generator=torch.Generator().manual_seed(0)) / 8
    mlp.down_proj = _Adapted(base, A, torch.zeros(base.out_features, 2), alpha=4.0)
    return model


def _observe_training(answer: Callable[..., Any], batches: list[Pair]) -> dict[str, Any]:
    with unwatched():
        model = deepcopy(_qlora_model())
        adapter = model.model.layers[0].mlp.down_proj
        optimizer = torch.optim.SGD([adapter.A, adapter.B], lr=0.1)
    with props.recording(model, most=25) as fed:
        losses = [answer(model, optimizer, ids, labels) for ids, labels in batches]
    require(not any(loss is None for loss in losses), "It should return the loss. Is a `return` missing?")
    return {"losses": losses, "size of B afterwards": adapter.B.norm().item(), "forward passes": len(fed)}


def _show_training(batches: list[Pair]) -> dict[str, Any]:
    steps = {
        f"step {step}: {name}": part
        for step, batch in enumerate(batches, start=1)
        for name, part in zip(["ids", "labels"], batch, strict=True)
    }
    return {"model": _qlora_model(), **steps}


_BATCH = training_batch(_TWO_EXAMPLES, 2, 0)

TRAIN_STEP = Exercise(
    reference=train_step,
    examples=[([_BATCH],), ([_BATCH] * 2,)],
    draw=lambda rng: ([_draw_batch(rng) for _ in range(rng.randint(2, 3))],),
    draws=8,
    run=_observe_training,
    shown=_show_training,
    tolerance=1e-3,
    mistakes=mistakes.for_train_step,
    uses=["reply_loss"],
)


# merge_lora


def _observe_merge(answer: Callable[..., Any], base: NF4Linear, *adapter: Any) -> dict[str, Any]:
    with unwatched():
        base = deepcopy(base)
    layer = answer(base, *adapter)
    require(isinstance(layer, nn.Linear), f"Return an nn.Linear. Yours is of type {type(layer).__name__}.")
    bias = torch.zeros(base.out_features) if layer.bias is None else layer.bias.detach()
    for name, dtype in {"weight": layer.weight.dtype, "bias": bias.dtype}.items():
        require(dtype == torch.float32, f"The layer's {name} should be torch.float32, and yours is {dtype}.")
    return {"weight": layer.weight.detach(), "bias": bias}


def _draw_merge(rng: random.Random) -> Case:
    sizes = rng.choice([4, 6, 8]), rng.randint(2, 6), rng.randint(1, 3)
    return _adapted_layer(rng, *sizes, bias=rng.random() < 0.5, size=0.01)


MERGE_LORA = Exercise(
    reference=merge_lora,
    examples=[
        _adapted_layer(random.Random(seed), *sizes, size=0.01)
        for seed, sizes in enumerate([(4, 2, 1, False), (4, 2, 2, True), (4, 4, 2, False)])
    ],
    draw=_draw_merge,
    run=_observe_merge,
    shown=_show_layer,
    mistakes=mistakes.for_merge_lora,
    lends=[dequantize],
)

EXERCISES = strictly(LORA_FORWARD, NEW_ADAPTER, TRAINING_BATCH, REPLY_LOSS, TRAIN_STEP, MERGE_LORA)
