"""Lesson 19's figures."""

from helpers.course.checking.checker import exercises_of
from helpers.course.figures.canvas import Box, Canvas

# The figures show what the reference answers do.
share_budget = exercises_of("19_serving")["share_budget"].reference


def three_latencies() -> Canvas:
    """A request arrives at 2 seconds, and its five tokens come at 3, 3.5, 4, 6 and 6.5 seconds. The time to first token
    is 1 second. The four gaps have a mean of 0.875 seconds, and the longest gap is 2 seconds."""
    canvas = Canvas("One stream, and the three numbers that describe it", height=214)

    def x(seconds: float) -> float:
        return 50 + 96 * (seconds - 2)

    def span(start: float, end: float) -> tuple[Box, Box]:
        return Box(x(start), 86, 0, 60), Box(x(end), 86, 0, 60)

    canvas.arrow((24, 118), (524, 118))
    canvas.text(x(2), 100, "arrival")
    canvas.line((x(2), 110), (x(2), 124))
    for number, seconds in enumerate([3, 3.5, 4, 6, 6.5], 1):
        canvas.line((x(seconds), 110), (x(seconds), 124))
        canvas.circle((x(seconds), 100), 11, str(number), "green")
    for seconds in [2, 3, 3.5, 4, 6, 6.5]:
        canvas.text(x(seconds), 135, f"{seconds:g} s", size=11)
    canvas.bracket(*span(2, 3), "time to first token: 1 s", "blue", above=True)
    canvas.bracket(*span(4, 6), "longest gap: 2 s", "red", above=True)
    canvas.bracket(*span(3, 6.5), "time per output token: 3.5 s / 4 gaps = 0.875 s", "purple")
    canvas.legend(16, 196, green="a token reaches the user")
    return canvas


def chunks() -> Canvas:
    """A and B are decoding when D arrives with 12 tokens. With no budget, one step feeds 14 tokens. With a budget of 6,
    three steps each feed one token of A, one of B and four of D, so A and B get a token after each short step."""
    canvas = Canvas("A budget cuts one long step into several short steps", height=288)
    for top, title, budget in ((52, "no budget", 14), (164, "a budget of 6 tokens", 6)):
        canvas.text(16, top, title, align="left")
        x, left = 16.0, 12
        while left:
            counts = share_budget([1, 1, left], budget)
            names = "AB" + "D" * counts[2]
            boxes = canvas.tokens(x, top + 14, names, ["blue", "blue"] + ["orange"] * counts[2], width=23)
            left -= counts[2]
            gets = "A and B get a token" if left else "A, B and D get a token"
            canvas.bracket(boxes[0], boxes[-1], f"a step of {len(names)} tokens")
            canvas.text((x + boxes[-1].right[0]) / 2, top + 75, gets, "green")
            x = boxes[-1].right[0] + 22
    canvas.legend(16, 270, blue="decode: the latest token of a reply", orange="prefill: a token of D's prompt")
    return canvas


def chain() -> Canvas:
    """Two prompts have the same second block and different first blocks. Each hash is computed from its block's ids and
    the hash before it, so the two second blocks get different hashes."""
    canvas = Canvas("Each hash takes in the hash before it", height=262)
    prompts = [("Reply in French .", "Do you sell bells", 1), ("Reply in German .", "Do you sell bells", 3)]
    for top, (*blocks, first) in zip((46, 146), prompts, strict=True):
        hashes = []
        for index, words in enumerate(blocks):
            x = 22 + 262 * index
            tokens = canvas.tokens(x, top, words.split(), "blue", width=56)
            formula = f"h{first + index} = hash({f'h{first}' if index else '0'}, ids)"
            hashes.append(canvas.box(x + 36, top + 48, 160, 26, formula, "orange", code=True))
            canvas.arrow(((x + tokens[-1].right[0]) / 2, top + 26), hashes[-1].top, style="blue")
        canvas.arrow(hashes[0].right, hashes[1].left, style="orange")
    canvas.text(16, 244, "The second blocks have the same ids. But h1 is not h3, so h2 is not h4.", align="left")
    return canvas


def eviction() -> Canvas:
    """A cache of four blocks stores a and b, and then c and d. A lookup of a and b makes those the most recently used.
    Storing e then evicts d, which is the last block of the prompt that was used longest ago."""
    canvas = Canvas("A cache of 4 blocks, with its blocks in order of eviction", height=264)
    calls = [("store a b", "ba", ""), ("store c d", "badc", ""), ("lookup a b", "dcba", ""), ("store e", "cbae", "d")]
    canvas.text(218, 52, "evicted next", "faint", align="left", size=11)
    canvas.text(467, 52, "used most recently", "faint", align="right", size=11)
    for index, (call, order, evicted) in enumerate(calls):
        y = 68 + 40 * index
        canvas.text(16, y + 12, call, align="left", code=True)
        cells = [""] * (4 - len(order)) + list(order)
        styles = ["orange" if cell in call.split()[1:] else "blue" if cell else "faint" for cell in cells]
        boxes = canvas.tokens(218, y, cells, styles, width=60)
        if evicted:
            canvas.arrow(boxes[0].left, canvas.tokens(126, y, [evicted], "red", width=60)[0].right, style="red")
    canvas.legend(16, 244, orange="used by this call", blue="used earlier", red="evicted", faint="empty")
    return canvas


def tail() -> Canvas:
    """Ten waits are sorted: eight are under a second, and the last two are 4 and 12 seconds. The 5th wait, 0.4 seconds,
    is the p50. The 9th, 4 seconds, is the p90. The mean, 1.9 seconds, is close to none of the waits."""
    canvas = Canvas("Ten waits, sorted: the mean describes nobody", height=250)
    waits = [0.1, 0.2, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 4, 12]
    ax = canvas.plot(64, 44, 456, 156, "rank", "wait (seconds)")
    labels = [
        f"{name}{wait:g}" for name, wait in zip([""] * 4 + ["p50\n", "", "", "", "p90\n", ""], waits, strict=True)
    ]
    bars = ax.bar(range(1, 11), waits, color=["#d97706" if "p" in label else "#3b82f6" for label in labels])
    ax.bar_label(bars, labels, size=11, padding=1)
    mean = sum(waits) / len(waits)
    ax.plot([0.5, 4.4], [mean, mean], color="#6b7280", linestyle="--", linewidth=1)
    ax.text(0.6, mean + 0.5, f"mean {mean:.1f}", size=11)
    ax.set(xticks=range(1, 11), ylim=(0, 14))
    return canvas


def split_reads() -> Canvas:
    """The server writes three events. The client receives the same bytes in two reads. The first read ends in the
    middle of the first event, and the second read holds the rest of that event and two whole events."""
    canvas = Canvas("The network keeps the order of the bytes, but not their grouping", height=232)
    writes = [r"data: Bikes\n\n", r"data:  have\n\n", r"data:  bells\n\n"]
    stream, cut = "".join(writes), 8
    rows = [
        ("the server's three writes", writes, "blue"),
        ("the client's two reads", [stream[:cut], stream[cut:]], "orange"),
    ]
    for top, (title, parts, style) in zip((52, 120), rows, strict=True):
        canvas.text(16, top, title, align="left")
        x = 16.0
        for part in parts:
            width = 11 * len(part)
            canvas.box(x, top + 14, width - 4, 28, part.replace(" ", "·"), style, size=16, code=True)
            x += width
    canvas.text(18, 184, "no event is\ncomplete yet", "red", align="left")
    canvas.text(316, 177, "three events are complete", "green")
    canvas.text(16, 216, r"A dot stands for a space, and \n for a newline.", "faint", align="left", size=11)
    return canvas


def server_parts() -> Canvas:
    """The client sends a request to its connection's thread, which adds the request to the engine. The engine's thread
    passes tokens back, and the connection's thread sends them as events. After a hang-up, it aborts the request."""
    canvas = Canvas("Where your functions are in the server", height=236)
    columns = [
        ("the client", "read_events\nlatencies", "plain"),
        ("a thread for each\nconnection", "stream_reply\nsse_event", "blue"),
        ("one thread for\nthe engine", "share_budget\nblock_hashes\nPrefixCache", "purple"),
    ]
    for index, (name, functions, style) in enumerate(columns):
        x = 16 + 195 * index
        canvas.text(x + 59, 58, name)
        canvas.box(x, 82, 118, 132, functions, style, code=True)
    for x, (asks, answers, ends) in ((134, ("request", "events", "hang-up")), (329, ("add", "tokens", "abort"))):
        for y, label, style in ((112, asks, "plain"), (156, answers, "green"), (200, ends, "red")):
            tail, head = (x + 77, x) if style == "green" else (x, x + 77)
            canvas.arrow((tail, y), (head, y), style=style)
            canvas.text(x + 38, y - 12, label, style)
    return canvas
