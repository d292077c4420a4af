"""Lesson 07: QLoRA adapters."""

import math
import random
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode

from helpers.course.checking import Case, Exercise, mistake, require, require_tensor, unwatched
from helpers.course.checks import props
from helpers.course.nf4 import NF4Linear, dequantize
from helpers.course.tiny import tiny_model

IGNORE = -100
Pair = tuple[Tensor, Tensor]
Examples = list[tuple[list[int], list[int]]]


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


def lora_forward(
    x: Float[Tensor, "*batch in"], base: Any, A: Float[Tensor, "rank in"], B: Float[Tensor, "out rank"], alpha: float
) -> Float[Tensor, "*batch out"]:
    return base(x) + alpha / len(A) * (x @ A.T @ B.T)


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


@mistake("no scale")
def _unscaled(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """You left out alpha / rank. An adapter that was trained with the usual scale of 2 would act at half strength."""
    return lora_forward(x, base, A, B, len(A))


@mistake("alpha not divided by the rank")
def _alpha_alone(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """The scale is alpha / rank, and the rank is the number of rows of A. An adapter of rank 16 would act 16 times too
    strongly, and drown the model."""
    return lora_forward(x, base, A, B, alpha * len(A))


@mistake("base scaled too")
def _all_scaled(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """The scale belongs to the adapter's path alone. Yours would change every layer of the model before any
    training."""
    return alpha / len(A) * _unscaled.function(x, base, A, B, alpha)


@mistake("full matrix built")
def _full_matrix(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """The values are right, but `B @ A` is as large as the layer. Training would keep one for every layer, which is the
    memory that 4 bits were meant to save. Multiply x by A first."""
    return base(x) + alpha / len(A) * (x @ (B @ A).T)


@mistake("no gradient through the base")
def _base_detached(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """You ran the base under `no_grad`, or detached it. Its weights are frozen already, but gradients must still pass
    through it to x, or the adapters of earlier layers learn from the wrong signal."""
    return lora_forward(x, lambda x: base(x).detach(), A, B, alpha)


@mistake("rank read from the wrong axis")
def _outputs_for_rank(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """You divided alpha by the number of outputs. The rank is `A.shape[0]`, or `B.shape[1]`. In a real layer the
    adapter would act hundreds of times too weakly."""
    return lora_forward(x, base, A, B, alpha * len(A) / len(B))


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
    mistakes=[_unscaled, _alpha_alone, _all_scaled, _full_matrix, _base_detached, _outputs_for_rank],
)


# new_adapter


def new_adapter(in_features: int, out_features: int, rank: int) -> tuple[nn.Parameter, nn.Parameter]:
    bound = 1 / math.sqrt(in_features)
    A = torch.empty(rank, in_features).uniform_(-bound, bound)
    return nn.Parameter(A), nn.Parameter(torch.zeros(out_features, rank))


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
    require(A.dtype == B.dtype == torch.float32, "Keep both in fp32: in 16 bits a small update is rounded away.")
    frozen = any(isinstance(matrix, nn.Parameter) and not matrix.requires_grad for matrix in (A, B))
    require(not frozen, "Both are to be trained, so neither may have `requires_grad=False`.")
    return {
        "A": _spread(A, 1 / math.sqrt(in_features)),
        "B": "not all zeros" if B.any() else "all zeros",
        "both are parameters": isinstance(A, nn.Parameter) and isinstance(B, nn.Parameter),
    }


@mistake("both zero")
def _both_zero(in_features: int, out_features: int, rank: int) -> Pair:
    """A's gradient is a multiple of B, and B's of A. With both at zero neither ever moves, and the loss stays flat
    however long you train."""
    A, B = new_adapter(in_features, out_features, rank)
    return nn.Parameter(0 * A), B


@mistake("both random")
def _both_random(in_features: int, out_features: int, rank: int) -> Pair:
    """With B random too, the adapter adds noise to every layer before the first step, and training must begin by
    undoing that."""
    A, B = new_adapter(in_features, out_features, rank)
    return A, nn.Parameter(torch.randn_like(B))


@mistake("A too large")
def _too_large(in_features: int, out_features: int, rank: int) -> Pair:
    """A goes past 1 / sqrt(in). Its size multiplies the effect of every step on B, so a learning rate that suits other
    people's adapters could make yours diverge."""
    A, B = new_adapter(in_features, out_features, rank)
    return nn.Parameter(torch.randn_like(A)), B


@mistake("plain tensors")
def _not_parameters(in_features: int, out_features: int, rank: int) -> Pair:
    """Wrap each in `nn.Parameter`, as the last step: arithmetic on a parameter gives a plain tensor again. A module
    doesn't list that among its parameters, so the optimizer would never train it."""
    A, B = new_adapter(in_features, out_features, rank)
    return A.data, B.data


@mistake("A covers part of the range")
def _too_narrow(in_features: int, out_features: int, rank: int) -> Pair:
    """A should reach from -bound to bound, and `torch.rand` draws from 0 to 1. If A is too small, B learns slowly.
    If it is all positive, its rows are alike, and the rank is partly wasted."""
    A, B = new_adapter(in_features, out_features, rank)
    return nn.Parameter(A.abs()), B


NEW_ADAPTER = Exercise(
    reference=new_adapter,
    examples=[(64, 16, 2), (36, 144, 4)],
    draw=lambda rng: (rng.randint(64, 300), rng.randint(9, 300), rng.randint(2, 8)),
    run=_observe_start,
    note="The bound is 1 / sqrt(in_features).",
    mistakes=[_both_zero, _both_random, _too_large, _not_parameters, _too_narrow],
)


# training_batch


def training_batch(
    examples: Examples, end_id: int, pad_id: int
) -> tuple[Int[Tensor, "batch seq"], Int[Tensor, "batch seq"]]:
    ids = [[*prompt, *reply, end_id] for prompt, reply in examples]
    labels = [[IGNORE] * len(prompt) + [*reply, end_id] for prompt, reply in examples]
    return _pad_right(ids, pad_id), _pad_right(labels, IGNORE)


def _pad_right(rows: list[list[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows])


def _observe_batch(answer: Callable[..., Any], examples: Examples, end_id: int, pad_id: int) -> dict[str, Any]:
    ids, labels = _two_tensors(answer(examples, end_id, pad_id), "the ids, and then the labels")
    return {"ids": ids, "labels": labels, "examples afterwards": examples}


def _draw_examples(rng: random.Random) -> Case:
    examples = [(props.token_ids(rng, 1, 4), props.token_ids(rng, 0, 4)) for _ in range(rng.randint(1, 4))]
    end_id = rng.randrange(props.VOCAB)
    return examples, end_id, rng.choice([end_id, rng.randrange(props.VOCAB)])


@mistake("prompt in the loss")
def _prompt_graded(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """The prompt's tokens have labels. The model would spend its steps learning to write the user's side, and with long
    prompts the replies would hardly count."""
    return training_batch([([], prompt + reply) for prompt, reply in examples], end_id, pad_id)


@mistake("padding found by its id")
def _masked_by_id(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """You ignored every label that equals the pad id. Where the end token serves as padding, that hides the real end
    token too, and the model never learns to stop. Go by the lengths."""
    ids, labels = training_batch(examples, end_id, pad_id)
    return ids, labels.masked_fill(ids == pad_id, IGNORE)


@mistake("padding in the loss")
def _padding_graded(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """You padded the labels with the pad id. Padding is easy to predict, so the loss would look good while short
    replies counted for little."""
    ids, _ = training_batch(examples, end_id, pad_id)
    return ids, _pad_right([[IGNORE] * len(prompt) + [*reply, end_id] for prompt, reply in examples], pad_id)


@mistake("no end token")
def _no_end(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """No row has an end token, so nothing teaches the model to stop. It would answer, and go on to write the user's
    next line."""
    ids = _pad_right([prompt + reply for prompt, reply in examples], pad_id)
    return ids, _pad_right([[IGNORE] * len(prompt) + reply for prompt, reply in examples], IGNORE)


@mistake("labels shifted")
def _shifted(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """Each label should stand under its own token. The loss does the shifting, here and in transformers, so the model
    would learn to skip every other token."""
    ids, labels = training_batch(examples, end_id, pad_id)
    return ids, labels.roll(-1, dims=1)


@mistake("caller's examples changed")
def _examples_changed(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """You appended the end token to the caller's replies, so they would gain another on every pass through the data.
    `reply + [end_id]` makes a new list."""
    batch = training_batch(examples, end_id, pad_id)
    for _, reply in examples:
        reply.append(end_id)
    return batch


@mistake("end token not in the loss")
def _end_ignored(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """The end token is among the ids, but its label is -100, so nothing teaches the model to say it. It would answer,
    and go on to write the user's next line."""
    ids, _ = training_batch(examples, end_id, pad_id)
    return ids, training_batch(examples, IGNORE, pad_id)[1]


@mistake("padded too far")
def _too_wide(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """You added the longest prompt to the longest reply, and they need not be in one row. Every step would compute
    columns of nothing but padding."""
    prompts, replies = zip(*examples, strict=True)
    ids, labels = training_batch([*examples, (max(prompts, key=len), max(replies, key=len))], end_id, pad_id)
    return ids[:-1], labels[:-1]


@mistake("pad id ignored")
def _zero_padded(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """You padded with 0 whatever `pad_id` is. In GPT-2 id 0 is "!", which would show when the rows are decoded."""
    return training_batch(examples, end_id, 0)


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
    mistakes=[
        _prompt_graded,
        _masked_by_id,
        _padding_graded,
        _no_end,
        _shifted,
        _examples_changed,
        _end_ignored,
        _too_wide,
        _zero_padded,
    ],
)


# reply_loss


def reply_loss(logits: Float[Tensor, "batch seq vocab"], labels: Int[Tensor, "batch seq"]) -> Float[Tensor, ""]:
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=IGNORE)


def _token_losses(logits: Tensor, labels: Tensor) -> Float[Tensor, "batch guess"]:
    return cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


def _observe_loss(answer: Callable[..., Any], logits: Tensor, labels: Tensor) -> dict[str, Any]:
    loss = require_tensor(answer(logits.requires_grad_(), labels), [], "The loss")
    return {"loss": loss.item(), "loss has a gradient": loss.requires_grad}


def _loss_case(rng: random.Random, labels: Tensor, vocab: int) -> Case:
    return (2 * torch.randn(*labels.shape, vocab, generator=props.generator(rng))).round(decimals=1), labels


def _draw_batch(rng: random.Random) -> Pair:
    return training_batch(*_draw_examples(rng))


@mistake("not shifted")
def _not_shifted(logits: Tensor, labels: Tensor) -> Tensor:
    """You scored each position against its own token, which it has just read. The model would learn to copy its input,
    and then say one token for ever. Position t predicts the label at t + 1."""
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


@mistake("ignored positions in the mean")
def _diluted(logits: Tensor, labels: Tensor) -> Tensor:
    """You divided by all the positions, ignored ones included. The loss would fall just because a batch had longer
    prompts or more padding."""
    return _token_losses(logits, labels).mean()


@mistake("mean of the rows' means")
def _by_rows(logits: Tensor, labels: Tensor) -> Tensor:
    """You averaged each row first. A token of a short reply then counts for more than one of a long reply, and your
    loss would not match that of transformers."""
    return (_token_losses(logits, labels).sum(-1) / (labels[:, 1:] != IGNORE).sum(-1)).mean()


@mistake("softmax applied twice")
def _softmax_twice(logits: Tensor, labels: Tensor) -> Tensor:
    """`cross_entropy` takes logits, and applies softmax itself. Given probabilities it sees nearly equal scores, so the
    loss would stay near log(vocab) and the model would barely learn."""
    return reply_loss(logits.softmax(-1), labels)


@mistake("shifted the wrong way")
def _shifted_back(logits: Tensor, labels: Tensor) -> Tensor:
    """You scored each position against the token before it. The model would learn to repeat what it has read. It is
    the logits that lose their last position, and the labels their first."""
    return cross_entropy(logits[:, 1:].flatten(0, 1), labels[:, :-1].flatten())


@mistake("minus sign lost")
def _no_minus(logits: Tensor, labels: Tensor) -> Tensor:
    """You return the mean of log p, and the loss is minus that. Training would make the replies ever less likely."""
    return -reply_loss(logits, labels)


@mistake("every position against every label")
def _all_pairs(logits: Tensor, labels: Tensor) -> Tensor:
    """Indexing with `[:, labels]` takes all the labels at each position, so the model would learn a reply's words and
    not their order. `gather` takes one for each."""
    counts = labels[:, 1:] != IGNORE
    return -logits[:, :-1][counts].log_softmax(-1)[:, labels[:, 1:][counts]].mean()


REPLY_LOSS = Exercise(
    reference=reply_loss,
    examples=[
        (torch.tensor([[[0.75, 0.25], [0.5, 0.5], [0.1, 0.9]]]).log(), torch.tensor([[IGNORE, 1, 0]])),
        _loss_case(random.Random(0), torch.tensor([[IGNORE, IGNORE, 2]]), 3),
        _loss_case(random.Random(1), torch.tensor([[IGNORE, 1, 2], [IGNORE, 0, IGNORE]]), 3),
    ],
    draw=lambda rng: _loss_case(rng, _draw_batch(rng)[1], props.VOCAB),
    run=_observe_loss,
    mistakes=[_not_shifted, _diluted, _by_rows, _softmax_twice, _shifted_back, _no_minus, _all_pairs],
    forbids=["ForCausalLMLoss"],
)


# train_step


def train_step(model: Any, optimizer: Any, ids: Int[Tensor, "batch seq"], labels: Int[Tensor, "batch seq"]) -> float:
    optimizer.zero_grad()
    loss = reply_loss(model(ids).logits, labels)
    loss.backward()
    optimizer.step()
    return loss.item()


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
    return {
        "losses": [loss.item() if isinstance(loss, Tensor) else loss for loss in losses],
        "type of the loss": type(losses[0]).__name__,
        "size of B afterwards": adapter.B.norm().item(),
        "forward passes": len(fed),
    }


def _show_training(batches: list[Pair]) -> dict[str, Any]:
    steps = {
        f"step {step}: {name}": part
        for step, batch in enumerate(batches, start=1)
        for name, part in zip(["ids", "labels"], batch, strict=True)
    }
    return {"model": _qlora_model(), **steps}


@mistake("gradients never cleared")
def _never_cleared(model: Any, optimizer: Any, ids: Tensor, labels: Tensor) -> float:
    """`backward` adds to the gradients that are there. Without `zero_grad`, each step also repeats all the steps before
    it, and training overshoots."""
    loss = reply_loss(model(ids).logits, labels)
    loss.backward()
    optimizer.step()
    return loss.item()


@mistake("nothing learned")
def _nothing_learned(model: Any, optimizer: Any, ids: Tensor, labels: Tensor) -> float:
    """The adapter never moved. Call `backward()` and then `step()`, in that order, with no `zero_grad` between them to
    wipe the gradients. A real run would end with no error, and save an adapter that does nothing."""
    return reply_loss(model(ids).logits, labels).item()


@mistake("ids for labels")
def _ids_as_labels(model: Any, optimizer: Any, ids: Tensor, labels: Tensor) -> float:
    """You took the loss against the ids, which throws the loss mask away. The model would train on prompts and padding
    too."""
    return train_step(model, optimizer, ids, ids)


@mistake("loss left as a tensor")
def _tensor_returned(model: Any, optimizer: Any, ids: Tensor, labels: Tensor) -> Tensor:
    """Return `loss.item()`. The tensor holds on to its step's graph, so a list of losses would use more memory with
    every step."""
    return torch.tensor(train_step(model, optimizer, ids, labels))


_BATCH = training_batch(_TWO_EXAMPLES, 2, 0)

TRAIN_STEP = Exercise(
    reference=train_step,
    examples=[([_BATCH],), ([_BATCH] * 2,)],
    draw=lambda rng: ([_draw_batch(rng) for _ in range(rng.randint(2, 3))],),
    draws=8,
    run=_observe_training,
    shown=_show_training,
    tolerance=1e-3,
    mistakes=[_never_cleared, _nothing_learned, _ids_as_labels, _tensor_returned],
    uses=["reply_loss"],
)


# merge_lora


def merge_lora(base: Any, A: Float[Tensor, "rank in"], B: Float[Tensor, "out rank"], alpha: float) -> nn.Linear:
    return _linear(dequantize(base) + alpha / len(A) * (B @ A), base.bias)


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None)
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer


def _observe_merge(answer: Callable[..., Any], base: NF4Linear, *adapter: Any) -> dict[str, Any]:
    with unwatched():
        base = deepcopy(base)
    layer = answer(base, *adapter)
    require(isinstance(layer, nn.Linear), f"Return an nn.Linear. Yours is of type {type(layer).__name__}.")
    bias = torch.zeros(base.out_features) if layer.bias is None else layer.bias.detach()
    return {"weight": layer.weight.detach(), "bias": bias}


def _draw_merge(rng: random.Random) -> Case:
    sizes = rng.choice([4, 6, 8]), rng.randint(2, 6), rng.randint(1, 3)
    return _adapted_layer(rng, *sizes, bias=rng.random() < 0.5, size=0.01)


@mistake("rounded again")
def _requantized(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """You rounded the sum to NF4 again. The update is smaller than the gap between levels, so the weights fall back to
    where they were, and the fine-tune is lost as it was at the top of this lesson."""
    merged = merge_lora(base, A, B, alpha).weight.data
    return _linear(dequantize(NF4Linear(merged, None, base.in_features)), base.bias)


@mistake("no scale")
def _merged_unscaled(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """You added `B @ A` without alpha / rank. The merged model would have a weaker or stronger fine-tune than the one
    that you tested."""
    return merge_lora(base, A, B, len(A))


@mistake("merged in 16 bits")
def _in_bf16(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """bf16 keeps two or three digits of each weight, so the smallest updates round away. Keep the sum in fp32."""
    return _linear(merge_lora(base, A, B, alpha).weight.data.bfloat16(), base.bias)


@mistake("bias dropped")
def _no_bias(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """The base's bias is gone. Llama has none, so you would not notice there, but a merged GPT-2 or Qwen2 would be
    broken."""
    return _linear(merge_lora(base, A, B, alpha).weight.data, None)


@mistake("random bias")
def _random_bias(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """A new `nn.Linear` comes with a random bias, which would add noise to every layer. Replace it with the base's, or
    pass `bias=False` when the base has none."""
    layer = nn.Linear(base.in_features, base.out_features)
    layer.weight = nn.Parameter(dequantize(base) + alpha / len(A) * (B @ A))
    return layer


@mistake("alpha not divided by the rank")
def _merged_alpha_alone(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """The scale is alpha / rank, as in `lora_forward`. At rank 16 the merged update would be 16 times the one that you
    trained, and drown the model."""
    return merge_lora(base, A, B, alpha * len(A))


@mistake("random bias where the base has none")
def _bias_invented(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """When the base has no bias, the new layer keeps the random one that it was made with. Llama has none, so every
    layer would add noise. Assign `base.bias` even if it is `None`."""
    return (_random_bias.function if base.bias is None else merge_lora)(base, A, B, alpha)


@mistake("bias not copied")
def _bias_not_copied(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """`nn.Linear`'s `bias` argument says only whether there is one, and its values start random. A merged GPT-2 or
    Qwen2 would be broken. Assign the base's."""
    return (merge_lora if base.bias is None else _random_bias.function)(base, A, B, alpha)


@mistake("added to random weights")
def _onto_random(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """A new `nn.Linear` starts with random weights, and you added to them. Every layer would be full of noise. Replace
    them."""
    start = nn.Linear(base.in_features, base.out_features).weight.data
    return _linear(start + merge_lora(base, A, B, alpha).weight.data, base.bias)


MERGE_LORA = Exercise(
    reference=merge_lora,
    examples=[
        _adapted_layer(random.Random(seed), *sizes, size=0.01)
        for seed, sizes in enumerate([(4, 2, 1, False), (4, 2, 2, True), (4, 4, 2, False)])
    ],
    draw=_draw_merge,
    run=_observe_merge,
    shown=_show_layer,
    mistakes=[
        _requantized,
        _merged_unscaled,
        _in_bf16,
        _no_bias,
        _random_bias,
        _merged_alpha_alone,
        _bias_invented,
        _bias_not_copied,
        _onto_random,
    ],
    lends=[dequantize],
)

EXERCISES = [LORA_FORWARD, NEW_ADAPTER, TRAINING_BATCH, REPLY_LOSS, TRAIN_STEP, MERGE_LORA]
