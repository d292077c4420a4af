"""Lesson 15's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.course.checking import Mistakes
from helpers.course.checks.on_the_gpu import reference as right
from helpers.course.on_the_gpu.operations import Operation
from helpers.course.on_the_gpu.tiles import Pointer

Events = list[dict[str, Any]]

for_gpu_times = Mistakes()


def _between(events: Events, start: float, end: float) -> tuple[float, float]:
    busy, _ = right.gpu_times(events)
    return busy, end - start - busy


def _end(event: dict[str, Any]) -> float:
    return event["ts"] + event["dur"]


@for_gpu_times("CPU events counted as work")
def _all_busy(events: Events) -> tuple[float, float]:
    """You add up the durations of all the events. Only those whose "cat" is "kernel" ran on the GPU. A step that spends
    its time on launches would look as if it kept the GPU busy."""
    return right.gpu_times([event | {"cat": "kernel"} for event in events])


@for_gpu_times("the CPU's wait counted as work")
def _wait_is_busy(events: Events) -> tuple[float, float]:
    """You count the `sync` event as the GPU's work. The CPU has more categories than "cpu_op", and only the events
    whose "cat" is "kernel" ran on the GPU."""
    return right.gpu_times([event if event["cat"] == "cpu_op" else event | {"cat": "kernel"} for event in events])


@for_gpu_times("only the gaps between kernels")
def _between_kernels(events: Events) -> tuple[float, float]:
    """You measure from the first kernel to the last. The GPU also waits while the CPU launches the first kernel, and
    that wait is part of the step. Take the start and the end from all the events."""
    return right.gpu_times([event for event in events if event["cat"] == "kernel"])


@for_gpu_times("trace starts at zero")
def _from_zero(events: Events) -> tuple[float, float]:
    """You take the trace to start at time 0. A profiler's clock started long before the step did, so the GPU would seem
    to have been idle for days."""
    return _between(events, 0.0, max(map(_end, events)))


@for_gpu_times("trace ends at the last start")
def _to_last_start(events: Events) -> tuple[float, float]:
    """You end the trace at the largest "ts", which is when an event starts. That event still has its "dur" to run."""
    starts = [event["ts"] for event in events]
    return _between(events, min(starts), max(starts))


@for_gpu_times("events taken to be in order")
def _in_list_order(events: Events) -> tuple[float, float]:
    """You take the start from the first event of the list, and the end from the last. A profiler lists the events of
    the CPU and of the GPU separately, so the order of the list is not the order in time."""
    return _between(events, events[0]["ts"], _end(events[-1]))


@for_gpu_times("last to start taken as last to end")
def _sorted_by_start(events: Events) -> tuple[float, float]:
    """You end the trace when the event that starts last ends. An earlier event can end later, as the CPU's wait for the
    GPU does. Compare the ends of all the events."""
    return _in_list_order.function(sorted(events, key=lambda event: event["ts"]))


for_finish_time = Mistakes()


@for_finish_time("CPU waits for each kernel")
def _in_turn(work: list[float], launch: float) -> float:
    """You add every launch to every kernel's time. The CPU launches the next kernel while the GPU runs the previous
    one. A large model hides nearly all of its launches in that way."""
    return sum(work) + len(work) * launch


@for_finish_time("the larger of the two totals")
def _larger_total(work: list[float], launch: float) -> float:
    """You return the time of all the launches or of all the work, whichever is larger. That is only a lower limit. No
    kernel can run before its own launch has ended, so the GPU must sometimes wait even when it has the most to do."""
    return max(sum(work), len(work) * launch)


@for_finish_time("one kind of waiting for the whole step")
def _one_kind_of_waiting(work: list[float], launch: float) -> float:
    """You take the larger of two times: the GPU waits for every launch, or only for the first. One step can have both
    kinds of waiting. A long kernel in the middle waits for its launch, and the kernels after it wait for the GPU."""
    return max(len(work) * launch + work[-1], launch + sum(work))


@for_finish_time("the queue holds one kernel")
def _lockstep(work: list[float], launch: float) -> float:
    """You let the CPU get only one kernel ahead. The CPU never waits: during one long kernel it fills the queue with
    many short ones, which then run with no gaps."""
    return launch + sum(max(duration, launch) for duration in work[:-1]) + work[-1]


@for_finish_time("kernel starts with its launch")
def _early(work: list[float], launch: float) -> float:
    """You let a kernel start when its launch begins. The kernel reaches the queue only when its launch ends."""
    return right.finish_time(work, launch) - launch


@for_finish_time("kernels run side by side")
def _overlapping(work: list[float], launch: float) -> float:
    """You start each kernel as soon as it is launched, even if the GPU is still busy. A kernel would then read a result
    that the previous kernel has not yet written."""
    return max(count * launch + duration for count, duration in enumerate(work, 1))


for_kernel_bytes = Mistakes()


def _made(operations: list[Operation]) -> set[str]:
    return {operation.output for operation in operations}


@for_kernel_bytes("writes left out")
def _reads_only(operations: list[Operation], sizes: dict[str, int], needed: set[str]) -> int:
    """You count only what the kernel reads. A result that later code needs must travel to memory, and that takes as
    long as a read."""
    return right.kernel_bytes(operations, sizes, set())


@for_kernel_bytes("every result written")
def _all_written(operations: list[Operation], sizes: dict[str, int], needed: set[str]) -> int:
    """You count the output of every operation. A result that no later code needs stays in registers, and that saving is
    the purpose of fusing."""
    return right.kernel_bytes(operations, sizes, _made(operations))


@for_kernel_bytes("only the last result written")
def _last_written(operations: list[Operation], sizes: dict[str, int], needed: set[str]) -> int:
    """You count a write only for the last operation. Later code may need an earlier result too, as the next layer needs
    the residual sum. `needed` says which results those are."""
    return right.kernel_bytes(operations, sizes, {operations[-1].output})


@for_kernel_bytes("own results read from memory")
def _read_back(operations: list[Operation], sizes: dict[str, int], needed: set[str]) -> int:
    """You count a read for a tensor that the kernel itself has made. That tensor is still in registers."""
    used = {name for operation in operations for name in operation.inputs}
    return right.kernel_bytes(operations, sizes, needed) + sum(sizes[name] for name in used & _made(operations))


@for_kernel_bytes("an input read at each use")
def _read_again(operations: list[Operation], sizes: dict[str, int], needed: set[str]) -> int:
    """You count an input once for each time that it is used. A kernel loads the input once, and keeps it in
    registers."""
    made = _made(operations)
    reads = [name for operation in operations for name in operation.inputs if name not in made]
    return sum(sizes[name] for name in [*reads, *(made & needed)])


@for_kernel_bytes("other kernels' results written")
def _all_needed(operations: list[Operation], sizes: dict[str, int], needed: set[str]) -> int:
    """You count a write for every name in `needed`. Some of those tensors were in memory before this kernel ran. The
    kernel writes only the needed tensors that it makes."""
    return right.kernel_bytes(operations, sizes, set()) + sum(sizes[name] for name in needed)


for_replay = Mistakes()


@for_replay("the graph never sees the inputs")
def _rebound(graph: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Your new numbers never reach the memory that the graph reads. The graph knows only the addresses of the tensors
    that it was captured with, and `=` makes a name refer to another address. A model would repeat one step for ever."""
    return right.replay(graph, {})


@for_replay("the output buffer is returned")
def _shared_output(graph: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Each result is right when you return it, but it lies in the graph's own output buffer. The next replay overwrites
    that memory, so a caller who keeps several results finds the last result in all of them."""
    right.replay(graph, inputs)
    return graph.output


@for_replay("one step late")
def _late(graph: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Each call returns the result for the inputs of the call before. The inputs must be in their buffers before the
    replay, and the output can be read only after it."""
    before = graph.output.clone()
    right.replay(graph, inputs)
    return before


@for_replay("only the token ids are copied")
def _old_slots(graph: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The graph gets the new token ids, and keeps its old slots. Every token would be written to the same slot of the
    cache, at the same position."""
    return right.replay(graph, {"token_ids": inputs["token_ids"]})


for_run_in_bucket = Mistakes()


def _in_size(size: int, graphs: dict[int, Any], *rest: Any) -> Tensor:
    return right.run_in_bucket({size: graphs[size]}, *rest)


@for_run_in_bucket("always the largest graph")
def _largest(graphs: dict[int, Any], *rest: Any) -> Tensor:
    """You replay the largest graph for every batch. The logits are right, but one text would cost as much as a full
    batch."""
    return _in_size(max(graphs), graphs, *rest)


@for_run_in_bucket("an exact fit is passed over")
def _strictly_larger(graphs: dict[int, Any], token_ids: Tensor, *rest: Any) -> Tensor:
    """When the batch is exactly the size of a graph, you choose the next larger graph. The step then does more work,
    all of it on padding."""
    size = min((size for size in graphs if size > len(token_ids)), default=max(graphs))
    return _in_size(size, graphs, token_ids, *rest)


@for_run_in_bucket("the first graph that fits")
def _first_fit(graphs: dict[int, Any], token_ids: Tensor, *rest: Any) -> Tensor:
    """You take the first graph in the dict that is large enough, and the dict is not in order of size. Engines often
    capture the largest graph first."""
    return _in_size(next(size for size in graphs if size >= len(token_ids)), graphs, token_ids, *rest)


@for_run_in_bucket("padding writes to slot 0")
def _slot_zero(graphs: dict[int, Any], token_ids: Tensor, slots: Tensor, spare_slot: int) -> Tensor:
    """You pad the slots with 0. The graph can't tell padding from a real token, so the padding's key and value replace
    those in slot 0. The text that owns slot 0 loses its first token."""
    return right.run_in_bucket(graphs, token_ids, slots, 0)


@for_run_in_bucket("an earlier step's slots are left in the buffer")
def _old_padding(graphs: dict[int, Any], token_ids: Tensor, slots: Tensor, spare_slot: int) -> Tensor:
    """You fill only the start of each buffer. The rest still holds an earlier step's tokens, so the replay writes their
    slots again, and another text may own those slots by now. Fill the rest of `slots` with `spare_slot`."""
    old_slot = int(graphs[max(graphs)].inputs["slots"][-1])
    return right.run_in_bucket(graphs, token_ids, slots, old_slot)


@for_run_in_bucket("the padding's logits are returned")
def _uncut(graphs: dict[int, Any], token_ids: Tensor, slots: Tensor, spare_slot: int) -> Tensor:
    """You return a row of logits for the padding too. The caller would choose next tokens for texts that don't
    exist."""
    padding = (0, min(size for size in graphs if size >= len(slots)) - len(slots))
    return right.run_in_bucket(graphs, F.pad(token_ids, padding), F.pad(slots, padding, value=spare_slot), spare_slot)


for_norm_program = Mistakes()


def _norm_with(
    fault: str,
    row: int,
    x: Pointer,
    residual: Pointer,
    weight: Pointer,
    summed: Pointer,
    out: Pointer,
    width: int,
    eps: float,
    tile: int,
) -> None:
    columns = torch.arange(tile)
    mask, offsets = columns < width, row * width + columns
    sources = columns if fault == "first row" else offsets
    mask = offsets < width if fault == "mask" else mask
    own = x.load(sources, mask)
    total = own + residual.load(sources, mask)
    summed.store(offsets, total, mask)
    if fault == "reload":
        total = summed.load(offsets, mask)
    normed = own if fault == "no residual" else total
    mean_square = (normed * normed).sum() / (tile if fault == "tile" else width)
    root = mean_square.sqrt() + eps if fault == "eps" else (mean_square + eps).sqrt()
    out.store(offsets, normed / root * weight.load(columns, mask), mask)


@for_norm_program("mean over the tile")
def _over_tile(*arguments: Any) -> None:
    """You divide the sum of squares by the size of the tile. The zeros beyond the row are not part of the row, so
    divide by `width`. For a row of 576 in a tile of 1,024, every output would be a third too large."""
    _norm_with("tile", *arguments)


@for_norm_program("every program reads the first row")
def _first_row(*arguments: Any) -> None:
    """The offsets of your loads don't depend on the row, so every token gets the first token's result. A batch of one
    would hide this."""
    _norm_with("first row", *arguments)


@for_norm_program("the residual is left out of the norm")
def _without_residual(*arguments: Any) -> None:
    """You take the norm of `x` alone. The next part of the model must see the norm of the sum, or it would know only
    what the part before it added."""
    _norm_with("no residual", *arguments)


@for_norm_program("eps outside the root")
def _eps_outside(*arguments: Any) -> None:
    """You add `eps` after the square root. The model was trained with `eps` added to the mean square, and the two
    differ when a row's numbers are small."""
    _norm_with("eps", *arguments)


SHARED_WITH_THE_KERNEL = list(for_norm_program)


@for_norm_program("the mask compares offsets with the width")
def _mask_of_offsets(*arguments: Any) -> None:
    """Only the first row is written. Every offset of a later row is `width` or more, so your mask switches the whole
    row off. The mask must test the place within the row."""
    _norm_with("mask", *arguments)


@for_norm_program("a tile is loaded again")
def _reloaded(*arguments: Any) -> None:
    """Your values are right, but you load one more row than you need to. Keep each tile in a variable, which on a GPU
    is in registers. Saving such loads is the purpose of fusing."""
    _norm_with("reload", *arguments)
