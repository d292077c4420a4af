"""Lesson 07's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from helpers.course.checking import Mistakes
from helpers.course.checks.qlora.props import Pair
from helpers.course.checks.qlora.reference import (
    IGNORE,
    Examples,
    linear,
    lora_forward,
    merge_lora,
    new_adapter,
    pad_right,
    reply_loss,
    train_step,
    training_batch,
)
from helpers.course.nf4 import NF4Linear, dequantize

# lora_forward

for_lora_forward = Mistakes()


@for_lora_forward("no scale")
def _unscaled(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """You left out alpha / rank. An adapter that was trained with the usual scale of 2 would act at half strength."""
    return lora_forward(x, base, A, B, len(A))


@for_lora_forward("alpha not divided by the rank")
def _alpha_alone(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """The scale is alpha / rank, and the rank is the number of rows of A. An adapter of rank 16 would act 16 times too
    strongly, and drown the model."""
    return lora_forward(x, base, A, B, alpha * len(A))


@for_lora_forward("base scaled too")
def _all_scaled(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """The scale belongs to the adapter's path alone. Yours would change every layer of the model before any
    training."""
    return alpha / len(A) * _unscaled.function(x, base, A, B, alpha)


@for_lora_forward("full matrix built")
def _full_matrix(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """The values are right, but `B @ A` is as large as the layer. Training would keep one for every layer, which is the
    memory that 4 bits were meant to save. Multiply x by A first."""
    return base(x) + alpha / len(A) * (x @ (B @ A).T)


@for_lora_forward("no gradient through the base")
def _base_detached(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """You ran the base under `no_grad`, or detached it. Its weights are frozen already, but gradients must still pass
    through it to x, or the adapters of earlier layers learn from the wrong signal."""
    return lora_forward(x, lambda x: base(x).detach(), A, B, alpha)


@for_lora_forward("rank read from the wrong axis")
def _outputs_for_rank(x: Tensor, base: Any, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    """You divided alpha by the number of outputs. The rank is `A.shape[0]`, or `B.shape[1]`. In a real layer the
    adapter would act hundreds of times too weakly."""
    return lora_forward(x, base, A, B, alpha * len(A) / len(B))


# new_adapter

for_new_adapter = Mistakes()


@for_new_adapter("both zero")
def _both_zero(in_features: int, out_features: int, rank: int) -> Pair:
    """A's gradient is a multiple of B, and B's of A. With both at zero neither ever moves, and the loss stays flat
    however long you train."""
    A, B = new_adapter(in_features, out_features, rank)
    return nn.Parameter(0 * A), B


@for_new_adapter("both random")
def _both_random(in_features: int, out_features: int, rank: int) -> Pair:
    """With B random too, the adapter adds noise to every layer before the first step, and training must begin by
    undoing that."""
    A, B = new_adapter(in_features, out_features, rank)
    return A, nn.Parameter(torch.randn_like(B))


@for_new_adapter("A too large")
def _too_large(in_features: int, out_features: int, rank: int) -> Pair:
    """A goes past 1 / sqrt(in). Its size multiplies the effect of every step on B, so a learning rate that suits other
    people's adapters could make yours diverge."""
    A, B = new_adapter(in_features, out_features, rank)
    return nn.Parameter(torch.randn_like(A)), B


@for_new_adapter("plain tensors")
def _not_parameters(in_features: int, out_features: int, rank: int) -> Pair:
    """Wrap each in `nn.Parameter`, as the last step: arithmetic on a parameter gives a plain tensor again. A module
    doesn't list that among its parameters, so the optimizer would never train it."""
    A, B = new_adapter(in_features, out_features, rank)
    return A.data, B.data


@for_new_adapter("A covers part of the range")
def _too_narrow(in_features: int, out_features: int, rank: int) -> Pair:
    """A should reach from -bound to bound, and `torch.rand` draws from 0 to 1. If A is too small, B learns slowly.
    If it is all positive, its rows are alike, and the rank is partly wasted."""
    A, B = new_adapter(in_features, out_features, rank)
    return nn.Parameter(A.abs()), B


# training_batch

for_training_batch = Mistakes()


@for_training_batch("prompt in the loss")
def _prompt_graded(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """The prompt's tokens have labels. The model would spend its steps learning to write the user's side, and with long
    prompts the replies would hardly count."""
    return training_batch([([], prompt + reply) for prompt, reply in examples], end_id, pad_id)


@for_training_batch("padding found by its id")
def _masked_by_id(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """You ignored every label that equals the pad id. Where the end token serves as padding, that hides the real end
    token too, and the model never learns to stop. Go by the lengths."""
    ids, labels = training_batch(examples, end_id, pad_id)
    return ids, labels.masked_fill(ids == pad_id, IGNORE)


@for_training_batch("padding in the loss")
def _padding_graded(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """You padded the labels with the pad id. Padding is easy to predict, so the loss would look good while short
    replies counted for little."""
    ids, _ = training_batch(examples, end_id, pad_id)
    return ids, pad_right([[IGNORE] * len(prompt) + [*reply, end_id] for prompt, reply in examples], pad_id)


@for_training_batch("no end token")
def _no_end(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """No row has an end token, so nothing teaches the model to stop. It would answer, and go on to write the user's
    next line."""
    ids = pad_right([prompt + reply for prompt, reply in examples], pad_id)
    return ids, pad_right([[IGNORE] * len(prompt) + reply for prompt, reply in examples], IGNORE)


@for_training_batch("labels shifted")
def _shifted(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """Each label should stand under its own token. The loss does the shifting, here and in transformers, so the model
    would learn to skip every other token."""
    ids, labels = training_batch(examples, end_id, pad_id)
    return ids, labels.roll(-1, dims=1)


@for_training_batch("caller's examples changed")
def _examples_changed(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """You appended the end token to the caller's replies, so they would gain another on every pass through the data.
    `reply + [end_id]` makes a new list."""
    batch = training_batch(examples, end_id, pad_id)
    for _, reply in examples:
        reply.append(end_id)
    return batch


@for_training_batch("end token not in the loss")
def _end_ignored(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """The end token is among the ids, but its label is -100, so nothing teaches the model to say it. It would answer,
    and go on to write the user's next line."""
    ids, _ = training_batch(examples, end_id, pad_id)
    return ids, training_batch(examples, IGNORE, pad_id)[1]


@for_training_batch("padded too far")
def _too_wide(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """You added the longest prompt to the longest reply, and they need not be in one row. Every step would compute
    columns of nothing but padding."""
    prompts, replies = zip(*examples, strict=True)
    ids, labels = training_batch([*examples, (max(prompts, key=len), max(replies, key=len))], end_id, pad_id)
    return ids[:-1], labels[:-1]


@for_training_batch("pad id ignored")
def _zero_padded(examples: Examples, end_id: int, pad_id: int) -> Pair:
    """You padded with 0 whatever `pad_id` is. In GPT-2 id 0 is "!", which would show when the rows are decoded."""
    return training_batch(examples, end_id, 0)


# reply_loss

for_reply_loss = Mistakes()


def _token_losses(logits: Tensor, labels: Tensor) -> Float[Tensor, "batch guess"]:
    return cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


@for_reply_loss("not shifted")
def _not_shifted(logits: Tensor, labels: Tensor) -> Tensor:
    """You scored each position against its own token, which it has just read. The model would learn to copy its input,
    and then say one token for ever. Position t predicts the label at t + 1."""
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


@for_reply_loss("ignored positions in the mean")
def _diluted(logits: Tensor, labels: Tensor) -> Tensor:
    """You divided by all the positions, ignored ones included. The loss would fall just because a batch had longer
    prompts or more padding."""
    return _token_losses(logits, labels).mean()


@for_reply_loss("mean of the rows' means")
def _by_rows(logits: Tensor, labels: Tensor) -> Tensor:
    """You averaged each row first. A token of a short reply then counts for more than one of a long reply, and your
    loss would not match that of transformers."""
    return (_token_losses(logits, labels).sum(-1) / (labels[:, 1:] != IGNORE).sum(-1)).mean()


@for_reply_loss("softmax applied twice")
def _softmax_twice(logits: Tensor, labels: Tensor) -> Tensor:
    """`cross_entropy` takes logits, and applies softmax itself. Given probabilities it sees nearly equal scores, so the
    loss would stay near log(vocab) and the model would barely learn."""
    return reply_loss(logits.softmax(-1), labels)


@for_reply_loss("shifted the wrong way")
def _shifted_back(logits: Tensor, labels: Tensor) -> Tensor:
    """You scored each position against the token before it. The model would learn to repeat what it has read. It is
    the logits that lose their last position, and the labels their first."""
    return cross_entropy(logits[:, 1:].flatten(0, 1), labels[:, :-1].flatten())


@for_reply_loss("minus sign lost")
def _no_minus(logits: Tensor, labels: Tensor) -> Tensor:
    """You return the mean of log p, and the loss is minus that. Training would make the replies ever less likely."""
    return -reply_loss(logits, labels)


@for_reply_loss("every position against every label")
def _all_pairs(logits: Tensor, labels: Tensor) -> Tensor:
    """Indexing with `[:, labels]` takes all the labels at each position, so the model would learn a reply's words and
    not their order. `gather` takes one for each."""
    counts = labels[:, 1:] != IGNORE
    return -logits[:, :-1][counts].log_softmax(-1)[:, labels[:, 1:][counts]].mean()


# train_step

for_train_step = Mistakes()


@for_train_step("gradients never cleared")
def _never_cleared(model: Any, optimizer: Any, ids: Tensor, labels: Tensor) -> float:
    """`backward` adds to the gradients that are there. Without `zero_grad`, each step also repeats all the steps before
    it, and training overshoots."""
    loss = reply_loss(model(ids).logits, labels)
    loss.backward()
    optimizer.step()
    return loss.item()


@for_train_step("nothing learned")
def _nothing_learned(model: Any, optimizer: Any, ids: Tensor, labels: Tensor) -> float:
    """The adapter never moved. Call `backward()` and then `step()`, in that order, with no `zero_grad` between them to
    wipe the gradients. A real run would end with no error, and save an adapter that does nothing."""
    return reply_loss(model(ids).logits, labels).item()


@for_train_step("ids for labels")
def _ids_as_labels(model: Any, optimizer: Any, ids: Tensor, labels: Tensor) -> float:
    """You took the loss against the ids, which throws the loss mask away. The model would train on prompts and padding
    too."""
    return train_step(model, optimizer, ids, ids)


@for_train_step("loss left as a tensor")
def _tensor_returned(model: Any, optimizer: Any, ids: Tensor, labels: Tensor) -> Tensor:
    """Return `loss.item()`. The tensor holds on to its step's graph, so a list of losses would use more memory with
    every step."""
    return torch.tensor(train_step(model, optimizer, ids, labels))


# merge_lora

for_merge_lora = Mistakes()


@for_merge_lora("rounded again")
def _requantized(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """You rounded the sum to NF4 again. The update is smaller than the gap between levels, so the weights fall back to
    where they were, and the fine-tune is lost as it was at the top of this lesson."""
    merged = merge_lora(base, A, B, alpha).weight.data
    return linear(dequantize(NF4Linear(merged, None, base.in_features)), base.bias)


@for_merge_lora("no scale")
def _merged_unscaled(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """You added `B @ A` without alpha / rank. The merged model would have a weaker or stronger fine-tune than the one
    that you tested."""
    return merge_lora(base, A, B, len(A))


@for_merge_lora("merged in 16 bits")
def _in_bf16(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """bf16 keeps two or three digits of each weight, so the smallest updates round away. Keep the sum in fp32."""
    return linear(merge_lora(base, A, B, alpha).weight.data.bfloat16(), base.bias)


@for_merge_lora("bias dropped")
def _no_bias(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """The base's bias is gone. Llama has none, so you would not notice there, but a merged GPT-2 or Qwen2 would be
    broken."""
    return linear(merge_lora(base, A, B, alpha).weight.data, None)


@for_merge_lora("random bias")
def _random_bias(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """A new `nn.Linear` comes with a random bias, which would add noise to every layer. Replace it with the base's, or
    pass `bias=False` when the base has none."""
    layer = nn.Linear(base.in_features, base.out_features)
    layer.weight = nn.Parameter(dequantize(base) + alpha / len(A) * (B @ A))
    return layer


@for_merge_lora("alpha not divided by the rank")
def _merged_alpha_alone(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """The scale is alpha / rank, as in `lora_forward`. At rank 16 the merged update would be 16 times the one that you
    trained, and drown the model."""
    return merge_lora(base, A, B, alpha * len(A))


@for_merge_lora("random bias where the base has none")
def _bias_invented(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """When the base has no bias, the new layer keeps the random one that it was made with. Llama has none, so every
    layer would add noise. Assign `base.bias` even if it is `None`."""
    return (_random_bias.function if base.bias is None else merge_lora)(base, A, B, alpha)


@for_merge_lora("bias not copied")
def _bias_not_copied(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """`nn.Linear`'s `bias` argument says only whether there is one, and its values start random. A merged GPT-2 or
    Qwen2 would be broken. Assign the base's."""
    return (merge_lora if base.bias is None else _random_bias.function)(base, A, B, alpha)


@for_merge_lora("added to random weights")
def _onto_random(base: NF4Linear, A: Tensor, B: Tensor, alpha: float) -> nn.Linear:
    """A new `nn.Linear` starts with random weights, and you added to them. Every layer would be full of noise. Replace
    them."""
    start = nn.Linear(base.in_features, base.out_features).weight.data
    return linear(start + merge_lora(base, A, B, alpha).weight.data, base.bias)
