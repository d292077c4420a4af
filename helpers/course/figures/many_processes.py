"""Lesson 11's figures."""

import json

import torch

from helpers.course.figures.canvas import Canvas

_ROWS = "abcde"
_RANK_STYLES = ("blue", "orange")


def two_processes() -> Canvas:
    """One script is started twice. Both processes have world size 2 and their own copy of the model. The process
    with rank 0 uses GPU 0 and answers rows 0, 2 and 4. The process with rank 1 uses GPU 1 and answers rows 1 and 3."""
    canvas = Canvas("Two processes run the same script, and their ranks tell them apart", height=290)
    script = canvas.box(215, 40, 110, 28, "job.py", code=True)
    for rank, style in enumerate(_RANK_STYLES):
        x = 16 + 264 * rank
        process = canvas.box(x, 104, 244, 170)
        canvas.arrow(script.bottom, process.top)
        canvas.text(x + 14, 122, "a process, with its own memory", "faint", align="left")
        canvas.text(x + 14, 148, "world_size = 2", align="left", code=True)
        canvas.text(x + 14, 168, f"rank = {rank}", style, align="left", bold=True, code=True)
        canvas.box(x + 14, 186, 216, 30, f"a copy of the model, on GPU {rank}", "purple")
        canvas.text(x + 14, 246, "shard", align="left")
        for place, row in enumerate(range(rank, len(_ROWS), 2)):
            canvas.box(x + 60 + 57 * place, 234, 54, 24, f"row {row}", style)
    return canvas


def doubled_and_misplaced() -> Canvas:
    """The sampler adds a second France to five questions, and deals them to two ranks. Joining the two lists of
    answers gives Paris, Athens, Berlin, Tokyo, Madrid, Paris. Only the first is beside the right question."""
    canvas = Canvas("Two faults: a repeated row, and answers in the wrong order", height=290)
    countries = ["France", "Japan", "Greece", "Spain", "Germany", "France"]
    capitals = ["Paris", "Tokyo", "Athens", "Madrid", "Berlin", "Paris"]
    order = [0, 2, 4, 1, 3, 5]
    left, width = 100, 68
    canvas.text(16, 76, "questions", align="left")
    asked = canvas.tokens(left, 64, countries, [*_RANK_STYLES * 2, "blue", "red"], width)
    for place, box in enumerate(asked):
        canvas.text(box.centre[0], 52, f"row {place}" if place < 5 else "row 0 again", size=11)
    canvas.text(16, 162, "answers", align="left")
    answers = canvas.tokens(left, 150, [capitals[row] for row in order], ["blue"] * 3 + ["orange"] * 2 + ["red"], width)
    for row, box in zip(order, answers, strict=True):
        canvas.arrow(asked[row].bottom, box.top, style=_RANK_STYLES[row % 2])
    canvas.bracket(answers[0], answers[2], "rank 0's list", "blue")
    canvas.bracket(answers[3], answers[5], "rank 1's list", "orange")
    canvas.text(16, 238, "printed\nbeside", align="left")
    canvas.tokens(left, 226, [*countries[:5], "nothing"], "plain", width)
    for place, (row, box) in enumerate(zip(order, answers, strict=True)):
        verdict = "extra" if place == 5 else "right" if row == place else "wrong"
        canvas.text(box.centre[0], 265, verdict, "green" if verdict == "right" else "red")
    return canvas


def deal_and_gather() -> Canvas:
    """Rows a to e are dealt in turn, so rank 0 gets a, c and e, and rank 1 gets b and d. Each rank answers its rows.
    Gathering takes one answer from each rank in turn, which gives A to E in the order of the questions."""
    canvas = Canvas("Gathering undoes the dealing", height=335)
    styles = [_RANK_STYLES[row % 2] for row in range(len(_ROWS))]
    asked = canvas.tokens(190, 60, list(_ROWS), styles, 44)
    gathered = canvas.tokens(190, 276, list(_ROWS.upper()), styles, 44)
    for row in range(len(_ROWS)):
        canvas.text(asked[row].centre[0], 48, f"row {row}", size=11)
        canvas.text(gathered[row].centre[0], 313, f"row {row}", size=11)
    for rank, (x, style) in enumerate(zip((150, 370), _RANK_STYLES, strict=True)):
        rows = range(rank, len(_ROWS), 2)
        shard = canvas.tokens(x, 140, [_ROWS[row] for row in rows], style, 44)
        answers = canvas.tokens(x, 196, [_ROWS[row].upper() for row in rows], style, 44)
        canvas.text(x - 6, 180, f"rank {rank}", style, align="right")
        for row, question, answer in zip(rows, shard, answers, strict=True):
            canvas.arrow(asked[row].bottom, question.top, style=style)
            canvas.arrow(question.bottom, answer.top, style="purple")
            canvas.arrow(answer.bottom, gathered[row].top, style=style)
    for y, step in [(112, "shard"), (180, "generate"), (248, "gather")]:
        canvas.text(16, y, step, align="left", code=True)
    return canvas


def all_gather() -> Canvas:
    """A timeline of two processes. Rank 1 finishes its two answers first, and waits in all_gather_object until rank 0
    has finished its three. Then both processes receive both lists of answers."""
    canvas = Canvas("A collective finishes only when every process has called it", height=225)
    shards = [list(_ROWS.upper()[rank::2]) for rank in range(2)]
    canvas.text(140, 48, "makes its answers")
    canvas.text(284, 48, "all_gather_object", code=True)
    canvas.text(440, 48, "receives")
    exchange = canvas.box(246, 64, 76, 94, "exchange", "green")
    for rank, (answers, style) in enumerate(zip(shards, _RANK_STYLES, strict=True)):
        y = 72 + 54 * rank
        canvas.text(16, y + 12, f"rank {rank}", style, align="left")
        last = canvas.tokens(66, y, answers, style, 50)[-1]
        if rank == 1:
            last = canvas.box(last.right[0] + 3, y, 50, 24, "waits", "faint")
        canvas.arrow(last.right, (exchange.x, y + 12))
        received = canvas.box(350, y, 174, 24, str(shards).replace("'", ""), code=True)
        canvas.arrow((exchange.right[0], y + 12), received.left)
    canvas.arrow((66, 184), (524, 184))
    canvas.text(295, 200, "time")
    return canvas


def _uniforms(seed: int, count: int) -> list[str]:
    numbers = torch.rand(count, generator=torch.Generator().manual_seed(seed))
    return [f"{number:.2f}" for number in numbers]


def random_numbers() -> Canvas:
    """The random number that each of four rows gets. One process with seed 0 gives them 0.50, 0.77, 0.09 and 0.13.
    Two processes with seed 0 give 0.50, 0.50, 0.77 and 0.77. With a seed for each request, every row has its own
    number at any world size."""
    canvas = Canvas("A row's random number depends on its shard, unless it has its own seed", height=300)
    left, width, rows = 220, 73, range(4)
    for row in rows:
        canvas.text(left + row * (width + 3) + width / 2, 50, f"row {row}")
    canvas.text(16, 76, "1 process, seed 0", align="left")
    canvas.tokens(left, 64, _uniforms(0, 4), "blue", width)
    canvas.line((16, 104), (524, 104), style="faint")
    canvas.text(16, 148, "2 processes,\neach with seed 0", align="left")
    for rank, style in enumerate(_RANK_STYLES):
        y = 120 + 32 * rank
        canvas.text(left - 8, y + 12, f"rank {rank}", style, align="right")
        for row, number in zip(rows[rank::2], _uniforms(0, 2), strict=True):
            canvas.tokens(left + row * (width + 3), y, [number], style, width)
    canvas.text(left + 150, 193, "rows 0 and 1 match, and so do rows 2 and 3", "red")
    canvas.line((16, 212), (524, 212), style="faint")
    canvas.text(16, 254, "any number of processes,\na seed for each request", align="left")
    for row, seed in enumerate([41, 85, 26, 72]):
        (box,) = canvas.tokens(left + row * (width + 3), 252, _uniforms(seed, 1), "green", width)
        canvas.text(box.centre[0], 238, f"seed {seed}", size=11)
    return canvas


def waiting_answers() -> Canvas:
    """Three answers arrive in the order row 2, row 0, row 1. Row 2 waits. Row 0 is written at once. When row 1
    arrives, rows 1 and 2 are both written."""
    canvas = Canvas("An answer is written once all the rows before it are written", height=250)
    answers, arrived = "QWE", set[int]()
    for row in range(len(answers)):
        canvas.text(176 + 55 * row, 50, f"row {row}")
    steps = [(2, "rows 0 and 1 are missing"), (0, "write Q"), (1, "write W, and then E")]
    for step, (new_row, outcome) in enumerate(steps):
        y = 64 + 50 * step
        arrived.add(new_row)
        written = [arrived.issuperset(range(row + 1)) for row in range(len(answers))]
        labels = [answer if row in arrived else "" for row, answer in enumerate(answers)]
        styles = [
            "blue" if done else "orange" if label else "faint" for done, label in zip(written, labels, strict=True)
        ]
        canvas.text(16, y + 12, f"{step + 1}. Row {new_row} arrives", align="left")
        canvas.tokens(150, y, labels, styles, 52)
        canvas.text(332, y + 12, outcome, align="left")
    canvas.legend(150, 226, faint="not arrived", orange="waiting", blue="in the file")
    return canvas


def torn_logs() -> Canvas:
    """Rank 0's log has whole lines for rows 0 and 4, and a torn line for row 2 with no newline. Rank 1's log has a
    whole line for row 1. So rows 0, 1 and 4 are done, and rows 2 and 3 are left."""
    canvas = Canvas("After a crash, only the lines that end with a newline count", height=290)
    entries = [(64, 0, " Paris"), (92, 4, " Berlin"), (176, 1, " Tokyo")]
    canvas.text(16, 50, "rank 0's log", align="left")
    canvas.text(16, 162, "rank 1's log", align="left")
    for y, row, text in entries:
        line = json.dumps({"row": row, "text": text})
        box = canvas.box(16, y, 7.3 * len(line) + 12, 24, line, "blue", code=True)
        canvas.tokens(box.right[0] + 3, y, ["\n"], "green")
        canvas.text(300, y + 12, f"whole: row {row} is done", "green", align="left")
    torn = '{"row": 2, "te'
    canvas.box(16, 120, 7.3 * len(torn) + 12, 24, torn, "red", code=True)
    canvas.text(300, 132, "torn: no newline", "red", align="left")
    done = {row for _, row, _ in entries}
    canvas.text(16, 240, "rows", align="left")
    canvas.tokens(60, 228, range(5), ["blue" if row in done else "orange" for row in range(5)], 40)
    canvas.legend(60, 271, blue="done", orange="left for the resumed job")
    return canvas
