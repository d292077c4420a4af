import contextlib
import math

import numpy
import torch
from torch import nn


def bad_layer_in_the_hook(model, reference, ids, tolerance):
    twins, bad = dict(reference.named_modules()), []
    names = {layer: name for name, layer in model.named_modules() if type(layer) is nn.Linear}

    def compare(layer, args, output):
        expected = twins[names[layer]](*args)
        error = torch.dist(output, expected) / torch.linalg.vector_norm(expected)
        if error.isnan() or error > tolerance:
            bad.append(names[layer])

    with contextlib.ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(compare))
        model(input_ids=ids, use_cache=False)
    return bad[0] if bad else None


@torch.inference_mode()
def bad_layer_by_replay(model, reference, ids, tolerance):
    inputs, handles = {}, []
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            handles.append(layer.register_forward_pre_hook(lambda _, args, name=name: inputs.update({name: args[0]})))
    model(ids)
    for handle in handles:
        handle.remove()
    for name, x in inputs.items():
        ours, theirs = model.get_submodule(name)(x), reference.get_submodule(name)(x)
        error = math.sqrt((ours - theirs).square().sum() / theirs.square().sum())
        if not math.isfinite(error) or error > tolerance:
            return name


def unpack(words, bits):
    return torch.stack([word.long() // 2**shift % 2**bits for word in words for shift in range(0, 32, bits)])


def unpack_into_bytes(words, bits):
    per_word = 32 // bits
    fields = torch.empty(len(words) * per_word, words.shape[1], dtype=torch.uint8)
    for place in range(per_word):
        fields[place::per_word] = words & ((1 << bits) - 1)
        words = words >> bits
    return fields


def zero_points_by_table(qzeros, bits, less_one=True):
    if less_one:
        qzeros = qzeros + {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
    return unpack(qzeros.t(), bits).t()


def zero_points_with_a_carry(qzeros, bits, less_one=True):
    rows = []
    for words in qzeros.tolist():
        rows.append([])
        for word in words:
            carry = 0
            for shift in range(0, 32, bits):
                carry, field = divmod((word >> shift) % 2**bits + less_one + carry, 2**bits)
                rows[-1].append(field)
    return torch.tensor(rows)


def dequantize_by_rows(q, zeros, scales, g_idx):
    return torch.stack([scales[g] * (row.float() - zeros[g]) for row, g in zip(q, g_idx, strict=True)])


def dequantize_by_groups(q, zeros, scales, g_idx):
    weight = q.float()
    for group, (zero, scale) in enumerate(zip(zeros.float(), scales.float(), strict=True)):
        weight[g_idx == group] = weight[g_idx == group] * scale - zero * scale
    return weight


def rounding_by_gathering_errors(weight, factor, scale, zero, bits):
    levels, errors = torch.zeros(weight.shape, dtype=torch.long), torch.zeros_like(weight)
    for i in range(len(weight)):
        row = weight[i] - factor[:, i] @ errors
        levels[i] = torch.clip(torch.round(row / scale + zero), 0, 2**bits - 1)
        errors[i] = (row - (levels[i] - zero) * scale) / factor[i, i]
    return levels


def rounding_in_levels(weight, factor, scale, zero, bits):
    q = weight.double() / scale + zero
    for i in range(len(q)):
        level = (q[i] + 0.5).floor().clamp(0, 2**bits - 1)
        q -= (factor[i] / factor[i, i])[:, None] * (q[i] - level)
    return q.round().float()


def groups_by_scatter(hessian, group_size):
    g_idx = torch.empty(len(hessian), dtype=torch.int32)
    for group, members in enumerate(torch.from_numpy(numpy.argsort(-hessian.diag().numpy())).split(group_size)):
        g_idx[members] = group
    return g_idx


def groups_by_counting(hessian, group_size):
    activity = torch.diagonal(hessian)
    return (activity[None] > activity[:, None]).sum(1) // group_size


RIGHT = {
    "first_bad_layer": [bad_layer_in_the_hook, bad_layer_by_replay],
    "unpack": [unpack, unpack_into_bytes],
    "zero_points": [zero_points_by_table, zero_points_with_a_carry],
    "dequantize": [dequantize_by_rows, dequantize_by_groups],
    "round_with_compensation": [rounding_by_gathering_errors, rounding_in_levels],
    "act_order_groups": [groups_by_scatter, groups_by_counting],
}
