"""Lesson 07's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from helpers.course.checking import Mistakes
from helpers.course.checks.qlora import reference as right
from helpers.course.checks.qlora.reference import IGNORE, Examples, Pair
from helpers.course.nf4 import NF4Linear, dequantize

for_lora_forward = Mistakes()


@for_lora_forward("alpha not divided by the rank")
def _alpha_alone(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """You multiply the correction by alpha. Multiply it by alpha / rank, where the rank is the number of rows of A. An
    adapter of rank 16 would otherwise act 16 times too strongly."""
    return right.lora_forward(x, base, A, B, alpha * len(A))


@for_lora_forward("full matrix built")
def _full_matrix(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """The values are right, but you build a matrix as large as the layer, such as `B @ A`. Training would keep such a
    matrix for every layer, and use up the memory that 4 bits were meant to save. Multiply x by A first."""
    return base(x) + alpha / len(A) * (x @ (B @ A).T)


@for_lora_forward("no gradient through the base")
def _base_detached(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """No gradient reaches x through the base layer, as happens under `no_grad` or after `detach`. The base layer's
    weights are frozen already. Gradients must still pass through that layer, or the adapters of earlier layers get
    wrong gradients."""
    return right.lora_forward(x, lambda x: base(x).detach(), A, B, alpha)


for_new_adapter = Mistakes()


@for_new_adapter("both zero")
def _both_zero(in_features: int, out_features: int, rank: int) -> Pair:
    """Both A and B are all zeros. A's gradient is zero while B is zero, and B's gradient is zero while A is zero. So
    neither matrix ever moves, and the loss stays the same however long you train."""
    A, B = right.new_adapter(in_features, out_features, rank)
    return nn.Parameter(0 * A), B


@for_new_adapter("both random")
def _both_random(in_features: int, out_features: int, rank: int) -> Pair:
    """B is not all zeros, so the adapter adds noise to every layer before the first step. Training would have to begin
    by undoing that noise."""
    A, B = right.new_adapter(in_features, out_features, rank)
    return A, nn.Parameter(torch.randn_like(B))


@for_new_adapter("A too large")
def _too_large(in_features: int, out_features: int, rank: int) -> Pair:
    """Some values of A are beyond 1 / sqrt(in_features). A larger A makes every step on B change the output more. A
    learning rate that suits other people's adapters could then make your loss rise."""
    A, B = right.new_adapter(in_features, out_features, rank)
    return nn.Parameter(torch.randn_like(A)), B


@for_new_adapter("A covers part of the range")
def _too_narrow(in_features: int, out_features: int, rank: int) -> Pair:
    """The values of A should reach from -bound to bound. Note that `torch.rand` draws from 0 to 1. If A is too small, B
    learns slowly. If A is all positive, its rows detect similar patterns, which wastes part of the rank."""
    A, B = right.new_adapter(in_features, out_features, rank)
    return nn.Parameter(A.abs()), B


for_training_batch = Mistakes()


@for_training_batch("prompt in the loss")
def _prompt_graded(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """The prompt's tokens count in your loss: their labels should be -100. The model would learn to write the user's
    questions, and with long prompts the replies would hardly count."""
    return right.training_batch([([], prompt + reply) for prompt, reply in examples], end_id, pad_id)


@for_training_batch("padding found by its id")
def _masked_by_id(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """You ignore every label that equals the pad id. Where the end token serves as padding, that hides the real end
    token too, and the model never learns to stop. Find the padding from the rows' lengths."""
    ids, labels = right.training_batch(examples, end_id, pad_id)
    return ids, labels.masked_fill(ids == pad_id, IGNORE)


@for_training_batch("padding in the loss")
def _padding_graded(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """Your labels are padded with the pad id, and should be padded with -100. Padding is easy to predict, so the loss
    would look good even if the model had not learned the replies."""
    ids, _ = right.training_batch(examples, end_id, pad_id)
    return ids, right.pad_right([[IGNORE] * len(prompt) + [*reply, end_id] for prompt, reply in examples], pad_id)


@for_training_batch("end token not in the loss")
def _end_ignored(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """The end token is among the ids, but its label is -100, so nothing teaches the model to stop. The model would
    answer, and go on to write the user's next line."""
    ids, _ = right.training_batch(examples, end_id, pad_id)
    return ids, right.training_batch(examples, IGNORE, pad_id)[1]


for_reply_loss = Mistakes()


def _token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


@for_reply_loss("not shifted")
def _not_shifted(logits: Tensor, labels: Tensor) -> Tensor:
    """You score each position against its own token, which the model has just read. The model would learn to copy its
    input, and would then repeat one token for ever. Position t predicts the label at t + 1."""
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


@for_reply_loss("ignored positions in the mean")
def _diluted(logits: Tensor, labels: Tensor) -> Tensor:
    """You divide by the number of all positions, including those whose label is -100. Divide by the number that count.
    Your loss would fall just because a batch had longer prompts or more padding."""
    return _token_losses(logits, labels).mean()


@for_reply_loss("mean of the rows' means")
def _by_rows(logits: Tensor, labels: Tensor) -> Tensor:
    """You average each row first. A token of a short reply then counts for more than a token of a long reply, and your
    loss would not match that of transformers."""
    return (_token_losses(logits, labels).sum(-1) / (labels[:, 1:] != IGNORE).sum(-1)).mean()


@for_reply_loss("softmax applied twice")
def _softmax_twice(logits: Tensor, labels: Tensor) -> Tensor:
    """You give `cross_entropy` probabilities, but it takes logits and applies softmax itself. A second softmax makes
    all the tokens about equally likely, so the loss would stay high and the model would barely learn."""
    return right.reply_loss(logits.softmax(-1), labels)


for_train_step = Mistakes()


@for_train_step("gradients never cleared")
def _never_cleared(model: Any, optimizer: Any, ids: Tensor, labels: Tensor) -> float:
    """`backward()` adds to the gradients that are already in `.grad`. Without `zero_grad()`, each step also uses the
    gradients of all the earlier batches, and moves the weights too far."""
    loss = right.reply_loss(model(ids).logits, labels)
    loss.backward()
    optimizer.step()
    return loss.item()


@for_train_step("nothing learned")
def _nothing_learned(model: Any, optimizer: Any, ids: Tensor, labels: Tensor) -> float:
    """The adapter's weights never change. Call `backward()` and then `step()`, with no `zero_grad()` between them,
    since that erases the gradients before `step()` reads them. A real run would end with no error, and save an adapter
    that does nothing."""
    return right.reply_loss(model(ids).logits, labels).item()


@for_train_step("ids for labels")
def _ids_as_labels(model: Any, optimizer: Any, ids: Tensor, labels: Tensor) -> float:
    """You compute the loss against the ids, and should use the labels. The ids have no -100, so the model would train
    on the prompts and the padding too."""
    return right.train_step(model, optimizer, ids, ids)


for_merge_lora = Mistakes()


@for_merge_lora("rounded again")
def _requantized(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """You round the sum to NF4 again. The update is much smaller than the gap between levels, so the weights return to
    their old levels. The fine-tune is lost, as it was at the start of this lesson."""
    layer = right.merge_lora(base, A, B, alpha)
    layer.weight.data = dequantize(NF4Linear(layer.weight.data, None, base.in_features))
    return layer


@for_merge_lora("bias dropped")
def _no_bias(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """Your merged layer has lost the base layer's bias. Llama has no biases, so it would hide this bug, but a merged
    GPT-2 or Qwen2 would be broken."""
    layer = right.merge_lora(base, A, B, alpha)
    layer.register_parameter("bias", None)
    return layer


@for_merge_lora("random bias")
def _random_bias(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """A new `nn.Linear` starts with a random bias, and your layer keeps that bias. It would add noise to the output of
    every merged layer. Replace it with `base.bias`."""
    layer = nn.Linear(base.in_features, base.out_features)
    layer.weight = right.merge_lora(base, A, B, alpha).weight
    return layer


@for_merge_lora("random bias where the base has none")
def _bias_invented(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """When the base has no bias, the new layer keeps the random one that it was made with. Llama has no biases, so
    every layer would add noise. Assign `base.bias` even if it is `None`."""
    return (_random_bias.function if base.bias is None else right.merge_lora)(base, A, B, alpha)
