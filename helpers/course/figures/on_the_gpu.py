"""Lesson 15's figures. Their times are made-up examples."""

from collections.abc import Sequence

from helpers.course.figures.canvas import Canvas
from helpers.course.on_the_gpu.traces import Event, queued

_LANES_X = 62  # Where a timeline's time starts.


def two_processors() -> Canvas:
    """Python runs on the CPU, and launches kernels into a queue. The GPU takes the kernels from the queue in order. Its
    thousands of cores read the weights from the GPU's own memory, at a very high bandwidth."""
    canvas = Canvas("The CPU launches kernels, and the GPU runs them in order", height=250)
    cpu = canvas.box(16, 44, 120, 92)
    canvas.text(cpu.centre[0], 60, "CPU", bold=True)
    python = canvas.box(28, 78, 96, 46, "Python\nand torch", "blue")
    queue = canvas.tokens(196, 89, ["add", "mul", "mm"], "orange", width=38)
    canvas.bracket(queue[0], queue[-1], "the queue", "orange")
    canvas.arrow(python.right, queue[0].left, style="blue", weight=2)
    canvas.text(166, 86, "launch", "blue")
    gpu = canvas.box(364, 44, 160, 192)
    canvas.text(gpu.centre[0], 60, "GPU", bold=True)
    cores = canvas.box(376, 78, 136, 46, "thousands\nof cores", "orange")
    memory = canvas.box(376, 172, 136, 52, "GPU memory:\nweights and cache", "purple")
    canvas.arrow(queue[-1].right, cores.left, style="orange", weight=2)
    canvas.text(340, 86, "run", "orange")
    canvas.arrow((396, memory.y), (396, cores.bottom[1]), style="purple", weight=3)
    canvas.text(408, 148, "high bandwidth", "purple", align="left")
    canvas.text(
        16, 196, "A launch sends only the kernel's name, some sizes,\nand the addresses of its tensors.", align="left"
    )
    return canvas


def _lanes(canvas: Canvas, y: float, events: Sequence[Event], scale: float, origin: float = 0) -> None:
    """Draw a lane for the CPU at `y`, and a lane for the GPU under it. `scale` is the pixels for a microsecond."""
    canvas.text(_LANES_X - 8, y + 12, "CPU", "blue", align="right")
    canvas.text(_LANES_X - 8, y + 42, "GPU", "orange", align="right")
    for event in events:
        is_kernel = event["cat"] == "kernel"
        style = "orange" if is_kernel else "blue" if event["cat"] == "cpu_op" else "faint"
        x = _LANES_X + scale * (event["ts"] - origin)
        canvas.box(x, y + 30 * is_kernel, scale * event["dur"], 24, event["name"], style)


def _time_axis(canvas: Canvas, y: float, ticks: range, scale: float) -> None:
    canvas.line((_LANES_X, y), (_LANES_X + scale * (ticks[-1] - ticks[0]), y))
    for tick in ticks:
        x = _LANES_X + scale * (tick - ticks[0])
        canvas.line((x, y), (x, y + 4))
        canvas.text(x, y + 14, str(tick), size=11)
    canvas.text(290, y + 34, "time (µs)")


def small_trace() -> Canvas:
    """The CPU launches mm from 100 to 110 microseconds and add from 110 to 120, and then waits until 125. The GPU runs
    mm from 110 to 116 and add from 120 to 122. It is busy for 8 microseconds, and idle for 10, 4 and 3."""
    canvas, scale = Canvas("The GPU is busy for 8 of these 25 microseconds", height=196), 18
    wait = {"name": "sync", "cat": "cuda_runtime", "ts": 20, "dur": 5}
    _lanes(canvas, 46, [*queued(["mm", "add"], [6, 2], launch=10), wait], scale)
    for start, length, state in [(0, 10, "idle"), (10, 6, "busy"), (16, 4, "idle"), (20, 2, "busy"), (22, 3, "idle")]:
        style = "red" if state == "idle" else "green"
        canvas.text(_LANES_X + scale * (start + length / 2), 118, f"{state}\n{length}", style, size=11)
    _time_axis(canvas, 144, range(100, 126, 5), scale)
    return canvas


def three_queues() -> Canvas:
    """Three timelines in which a launch takes 10 microseconds. Short kernels wait for their launches, and end at 32.
    Long kernels wait for each other, and end at 55. Behind one long kernel, short kernels collect in the queue, and the
    last ends at 42."""
    canvas, scale = Canvas("A kernel waits for its own launch, and for the kernel before it", height=384), 7.5
    cases = {
        "Short kernels: 2, 2 and 2 µs": [2, 2, 2],
        "Long kernels: 15, 15 and 15 µs": [15, 15, 15],
        "One long kernel, then short ones: 25, 2, 2 and 2 µs": [25, 2, 2, 2],
    }
    for index, (title, work) in enumerate(cases.items()):
        y, events = 62 + 98 * index, queued("ABCD"[: len(work)], work, launch=10)
        canvas.text(16, y - 14, title, align="left")
        _lanes(canvas, y, events, scale)
        end = events[-1]["ts"] + events[-1]["dur"]
        canvas.text(_LANES_X + scale * end + 6, y + 42, f"ends\nat {end:.0f}", "green", align="left", size=11)
    _time_axis(canvas, 330, range(0, 61, 10), scale)
    return canvas


def graph_addresses() -> Canvas:
    """A graph of two kernels. The first reads address 5000, multiplies by 2, and writes address 6000. The second reads
    6000, adds 1, and writes 7000. The input buffer at 5000 holds 1, 2, 3, and the output buffer at 7000 holds 3, 5,
    7."""
    canvas = Canvas("A graph holds kernels and addresses, and no Python names", height=262)
    canvas.box(16, 40, 508, 84)
    canvas.text(26, 54, "the graph", align="left", bold=True)
    first = canvas.box(92, 68, 164, 46, "read 5000, times 2,\nwrite 6000", "orange")
    second = canvas.box(284, 68, 164, 46, "read 6000, plus 1,\nwrite 7000", "orange")
    tensors = [([1, 2, 3], "blue", "input buffer"), ([2, 4, 6], "faint", ""), ([3, 5, 7], "green", "output buffer")]
    middles = []
    for index, (numbers, style, name) in enumerate(tensors):
        (cells,) = canvas.matrix(50 + 175 * index, 170, [numbers], cell=(30, 26), style=style)
        canvas.text(cells[1].centre[0], 212, f"address {5000 + 1000 * index}")
        canvas.text(cells[1].centre[0], 232, name, style, bold=True)
        middles.append(cells)
    canvas.arrow(middles[0][1].top, (130, first.bottom[1]), style="blue")
    canvas.arrow((220, first.bottom[1]), middles[1][0].top)
    canvas.arrow(middles[1][2].top, (320, second.bottom[1]))
    canvas.arrow((410, second.bottom[1]), middles[2][1].top, style="green")
    return canvas


def buckets() -> Canvas:
    """Three tokens go into the graph for four, with one token of padding. The real tokens write to slots 5, 73 and 130
    of their own texts. The padding writes to the spare slot, 256, and its row of logits is thrown away."""
    canvas = Canvas("Three tokens use the graph for four, with one token of padding", height=290)
    canvas.text(108, 54, "graphs for", align="right")
    for index, (label, style) in enumerate([("1 token", "faint"), ("2 tokens", "faint"), ("4 tokens", "green")]):
        canvas.box(116 + 100 * index, 42, 94, 24, label, style)

    def style_of(_: int, column: int) -> str:
        return "faint" if column == 3 else "orange"

    values = [[504, 31, 2270, 0], [5, 73, 130, 256]]
    _, slots = canvas.matrix(116, 88, values, cell=(100, 26), rows=["token_ids", "slots"], style=style_of)
    canvas.text(108, 194, "the cache", align="right")
    owners = ["text 0:\n0 to 63", "text 1:\n64 to 127", "text 2:\n128 to 191", "spare:\n256"]
    for column, (owner, slot) in enumerate(zip(owners, slots, strict=True)):
        part = canvas.box(slot.x + 3, 172, 94, 44, owner, "faint" if column == 3 else "blue")
        canvas.arrow(slot.bottom, part.top)
        canvas.box(slot.x + 3, 240, 94, 26, "thrown away" if column == 3 else "kept", "red" if column == 3 else "green")
    canvas.text(108, 253, "row of logits", align="right")
    return canvas


def round_trips() -> Canvas:
    """As two kernels, a = x times x and b = a plus y make five trips to memory of 4,000 bytes each: read x, write a,
    read a, read y, write b. As one fused kernel they make three, because a stays in registers."""
    canvas = Canvas("A fused kernel keeps its own results in registers", height=346)
    for top, title in [(48, "Two kernels: 5 trips, 20,000 bytes"), (200, "One fused kernel: 3 trips, 12,000 bytes")]:
        is_fused = top == 200
        canvas.text(16, top, title, align="left")
        canvas.text(84, top + 34, "cores", align="right")
        canvas.text(84, top + 110, "memory", align="right")
        if is_fused:
            canvas.box(100, top + 18, 410, 32, "a = x * x;  b = a + y", "orange", code=True)
        else:
            canvas.box(100, top + 18, 160, 32, "a = x * x", "orange", code=True)
            canvas.box(280, top + 18, 230, 32, "b = a + y", "orange", code=True)
        canvas.box(100, top + 96, 60, 28, "x", "blue", code=True)
        canvas.box(360, top + 96, 60, 28, "y", "blue", code=True)
        canvas.box(450, top + 96, 60, 28, "b", "green", code=True)
        trips = [(130, "read", "blue"), (390, "read", "blue"), (480, "write", "green")]
        if not is_fused:
            canvas.box(220, top + 96, 100, 28, "a", "red", code=True)
            trips += [(235, "write", "red"), (305, "read", "red")]
        for x, trip, style in trips:
            ends = [(x, top + 96), (x, top + 50)]
            canvas.arrow(*(ends if trip == "read" else ends[::-1]), style=style, weight=2)
            canvas.text(x + 7, top + 73, trip, style, align="left", size=11)
    return canvas


def one_program() -> Canvas:
    """A tensor of three rows of three numbers lies in memory as one line, at offsets 0 to 8. Program 1 has a tile of
    four, with the offsets 3, 4, 5 and 6. Its mask is false for offset 6, which belongs to row 2, so it loads 40, 50, 60
    and 0."""
    canvas = Canvas("Program 1 loads row 1, and its mask switches off the fourth offset", height=292)
    numbers, offsets = [[10 * (at + 1) for at in range(9)]], [str(at) for at in range(9)]
    (line,) = canvas.matrix(
        92, 92, numbers, (47, 26), ["memory"], offsets, style=lambda _, at: "orange" if at // 3 == 1 else "blue"
    )
    canvas.text(86, 81, "offset", align="right", size=11)
    for row in range(3):
        first, last = line[3 * row], line[3 * row + 2]
        canvas.line((first.x + 4, 68), (first.x + 4, 62), (last.right[0] - 4, 62), (last.right[0] - 4, 68))
        canvas.text(line[3 * row + 1].centre[0], 50, f"row {row}")
    tile: list[list[object]] = [[0, 1, 2, 3], [3, 4, 5, 6], ["True", "True", "True", "False"], [40, 50, 60, 0]]
    names = ["columns", "offsets = 1 × 3 + columns", "mask = columns < 3", "the loaded tile"]
    cells = canvas.matrix(line[3].x, 166, tile, (47, 26), names, style=lambda _, at: "faint" if at == 3 else "orange")
    for source, target in zip(line[3:6], cells[0], strict=False):
        canvas.arrow(source.bottom, target.top, style="orange", weight=2)
    canvas.text(line[6].centre[0], 142, "not\nread", "red", size=11)
    return canvas
