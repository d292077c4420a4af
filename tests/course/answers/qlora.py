import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from helpers.course.nf4 import dequantize


def forward_by_linear(x, base, A, B, alpha):
    result = base(x)
    result += functional.linear(functional.linear(x, A), B * alpha) / B.shape[1]
    return result


def forward_by_einsum(x, base, A, B, alpha):
    narrow = torch.einsum("...i,ri->...r", x, A) * alpha / A.size(0)
    return torch.einsum("...r,or->...o", narrow, B) + base.forward(x)


def adapter_from_layers(in_features, out_features, rank):
    down, up = nn.Linear(in_features, rank), nn.Linear(rank, out_features)
    return down.weight, nn.init.zeros_(up.weight)


def adapter_from_rand(in_features, out_features, rank):
    A = (2 * torch.rand(in_features, rank).T - 1) * in_features**-0.5
    return nn.Parameter(A), nn.Parameter(A.new_zeros(out_features, rank))


def batch_by_slices(examples, end_id, pad_id):
    ids = torch.full((len(examples), max(len(p) + len(r) for p, r in examples) + 1), pad_id)
    labels = torch.full_like(ids, -100)
    for row, (prompt, reply) in enumerate(examples):
        end = len(prompt) + len(reply) + 1
        ids[row, :end] = torch.tensor([*prompt, *reply, end_id])
        labels[row, len(prompt) : end] = ids[row, len(prompt) : end]
    return ids, labels


def batch_by_comparing_columns(examples, end_id, pad_id):
    ids = pad_sequence([torch.tensor([*p, *r, end_id]) for p, r in examples], batch_first=True, padding_value=pad_id)
    starts, ends = torch.tensor([[len(p), len(p + r)] for p, r in examples]).T[..., None]
    columns = torch.arange(ids.shape[1])
    return ids, ids.where((columns >= starts) & (columns <= ends), -100)


def reply_loss(logits, labels):
    rows, columns = (labels != -100).nonzero(as_tuple=True)
    return -logits.log_softmax(-1)[rows, columns - 1, labels[rows, columns]].mean()


def loss_by_padding_the_labels(logits, labels):
    return nn.CrossEntropyLoss()(logits.transpose(1, 2), functional.pad(labels[:, 1:], (0, 1), value=-100))


def step_that_clears_last(model, optimizer, ids, labels):
    model.train()
    loss = reply_loss(model(input_ids=ids).logits, labels)
    loss.backward()
    optimizer.step()
    model.zero_grad(set_to_none=False)
    return float(loss.detach())


def step_with_a_closure(model, optimizer, ids, labels):
    def closure():
        optimizer.zero_grad()
        loss = model(ids, labels=labels).loss
        loss.backward()
        return loss.item()

    return optimizer.step(closure)


@torch.no_grad()
def merge_by_copying(base, A, B, alpha):
    layer = nn.Linear(base.in_features, base.out_features)
    layer.weight.copy_(torch.addmm(dequantize(base), B, A, alpha=alpha / A.shape[0]))
    layer.bias.copy_(0 if base.bias is None else base.bias)
    return layer


def merge_by_probing(base, A, B, alpha):
    layer = nn.Linear(A.shape[1], len(B), bias=False)
    weight = base(torch.eye(A.shape[1])) - base(torch.zeros(A.shape[1]))
    layer.weight.data, layer.bias = weight.T + B @ A * alpha / len(A), base.bias
    return layer


RIGHT = {
    "lora_forward": [forward_by_linear, forward_by_einsum],
    "new_adapter": [adapter_from_layers, adapter_from_rand],
    "training_batch": [batch_by_slices, batch_by_comparing_columns],
    "reply_loss": [reply_loss, loss_by_padding_the_labels],
    "train_step": [step_that_clears_last, step_with_a_closure],
    "merge_lora": [merge_by_copying, merge_by_probing],
}
