"""Other right answers for lesson 15, and right and wrong edits of its kernel."""

from itertools import accumulate

import torch


def times_by_gaps(events):
    kernels = sorted((event["ts"], event["dur"]) for event in events if event["cat"] == "kernel")
    now, busy, idle = min(event["ts"] for event in events), 0, 0
    for start, duration in kernels:
        now, busy, idle = start + duration, busy + duration, idle + start - now
    return busy, idle + max(event["ts"] + event["dur"] for event in events) - now


def times_by_edges(events):
    edges = sorted(edge for event in events for edge in (event["ts"], event["ts"] + event["dur"]))
    busy = sum(event["dur"] * (event["cat"] == "kernel") for event in events)
    return [busy, edges[-1] - edges[0] - busy]


def finish_by_last_wait(work, launch):
    return max((index + 1) * launch + sum(work[index:]) for index in range(len(work)))


def finish_by_two_clocks(work, launch):
    gpu = 0
    for cpu, duration in zip(accumulate([launch] * len(work)), work, strict=True):
        gpu = (cpu if cpu > gpu else gpu) + duration
    return gpu


def replay_by_slices(graph, inputs):
    for name, buffer in graph.inputs.items():
        buffer[:] = inputs[name]
    graph.replay()
    return graph.output + 0


def replay(graph, inputs):
    torch._foreach_copy_([graph.inputs[name] for name in inputs], list(inputs.values()))
    graph.replay()
    return torch.empty_like(graph.output).copy_(graph.output)


def bucket_by_repeating_the_last_token(graphs, token_ids, slots, spare_slot):
    size = next(size for size in sorted(graphs) if size >= len(slots))
    picks = torch.arange(size).clamp(max=len(slots) - 1)
    return replay(graphs[size], {"token_ids": token_ids[picks], "slots": slots[picks]})[: len(slots)]


def bucket_with_padding_in_front(graphs, token_ids, slots, spare_slot):
    extra = 0
    while len(slots) + extra not in graphs:
        extra += 1
    inputs = {
        "token_ids": torch.tensor([1] * extra + token_ids.tolist()),
        "slots": torch.tensor([spare_slot] * extra + slots.tolist()),
    }
    return replay(graphs[len(slots) + extra], inputs)[extra:]


def bytes_by_registers(operations, sizes, needed):
    registers, total = set(), 0
    for _, inputs, output in operations:
        total += sum(sizes[name] for name in set(inputs) - registers) + sizes[output] * (output in needed)
        registers.update(inputs, [output])
    return total


def bytes_by_tensor(operations, sizes, needed):
    def moves(name):
        if any(operation.output == name for operation in operations):
            return name in needed
        return any(name in operation.inputs for operation in operations)

    return sum(size for name, size in sizes.items() if moves(name))


def norm_by_slice(row, x, residual, weight, summed, out, width, eps, tile):
    offsets = torch.arange(row * width, row * width + tile)
    mask = offsets < (row + 1) * width
    total = x.load(offsets, mask) + residual.load(offsets, mask)
    scale = (total[:width].pow(2).mean() + eps) ** -0.5
    out.store(offsets, total * scale * weight.load(torch.arange(tile), mask), mask)
    summed.store(offsets, total, mask=mask)


def norm_from_the_right(row, x, residual, weight, summed, out, width, eps, tile):
    columns = width - 1 - torch.arange(tile)
    offsets, mask = row * width + columns, columns >= 0
    total = residual.load(offsets, mask) + x.load(offsets, mask)
    summed.store(offsets, total, mask)
    out.store(offsets, weight.load(columns, mask) * total / (float(total @ total) / width + eps) ** 0.5, mask)


RIGHT = {
    "gpu_times": [times_by_gaps, times_by_edges],
    "finish_time": [finish_by_last_wait, finish_by_two_clocks],
    "replay": [replay_by_slices, replay],
    "run_in_bucket": [bucket_by_repeating_the_last_token, bucket_with_padding_in_front],
    "kernel_bytes": [bytes_by_registers, bytes_by_tensor],
    "norm_program": [norm_by_slice, norm_from_the_right],
}

RIGHT_KERNELS = {
    "norm_kernel": [
        {"total / tl.sqrt(": "total * tl.rsqrt(", "tl.sum(total * total)": "(total * total).sum(axis=0)"},
        {", other=0.0": "", "tl.sum(total * total)": "tl.sum(tl.where(mask, total * total, 0.0))"},
        {".to(tl.float32)": "", "total = x + residual": "total = (x + residual).to(tl.float32)"},
    ]
}
WRONG_KERNELS = {
    "norm_kernel": {
        "mean over the tile": {"/ width": "/ TILE"},
        "every program reads the first row": {
            "x_ptr + offsets": "x_ptr + columns",
            "al_ptr + offsets": "al_ptr + columns",
        },
        "the residual is left out of the norm": {"total * total": "x * x", "total / tl": "x / tl"},
        "eps outside the root": {"tl.sqrt(mean_square + eps)": "(tl.sqrt(mean_square) + eps)"},
        "squares in float16": {".to(tl.float32)": ""},
        "read out of bounds": {"weight_ptr + columns": "weight_ptr + offsets"},
        "write out of bounds": {"total, mask)": "total)"},
        "output not written": {"columns < width": "offsets < width"},
        "masked load without other": {", other=0.0": ""},
    }
}
