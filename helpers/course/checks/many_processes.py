"""Lesson 11: many processes."""

import builtins
import inspect
import json
import random
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice, tee, zip_longest
from numbers import Integral
from typing import Any

from helpers.course.checking import Case, Exercise, mistake, require
from helpers.course.checking.judge import rebound
from helpers.decoding.sampling import request_seed

Arrivals = Iterable[tuple[int, str]]


def _letters(rng: random.Random, count: int) -> list[str]:
    """In no order, and some of them alike."""
    return rng.choices("abcdefgh", k=count)


# shard


def shard(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    return rows[rank::world_size]


def _every_shard(answer: Callable[..., Any], rows: list[Any], world_size: int) -> dict[str, Any]:
    return {f"shard of rank {rank}": answer(list(rows), rank, world_size) for rank in range(world_size)}


@mistake("shards padded to one length")
def _padded(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """You filled the short shards with rows from the start, as DistributedSampler does. Those rows are answered
    twice, and count twice in any score."""
    return (rows * world_size)[rank : len(rows) + -len(rows) % world_size : world_size]


@mistake("leftover rows dropped")
def _tail_dropped(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """You gave every process the same number of rows, rounding down. The last few prompts of the file would never
    be answered, and nothing would say so."""
    return rows[rank : len(rows) - len(rows) % world_size : world_size]


@mistake("blocks of neighbours")
def _blocks(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """You cut the rows into blocks. None is lost, but in a file that is sorted by length one process would get
    all the long prompts, and the others would wait for it. Deal them in turn."""
    size = -(-len(rows) // world_size)
    return rows[rank * size : (rank + 1) * size]


@mistake("rank ignored")
def _rank_ignored(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """Every process starts from the first row. They would all answer the same prompts, and the rest would get no
    answer. Start from `rank`."""
    return rows[::world_size]


@mistake("places for rows")
def _places(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """You returned places in the list, and not what is in them. A resumed job shards only the rows that are left,
    so it would answer the first rows of the file again."""
    return list(range(rank, len(rows), world_size))


@mistake("stop for step")
def _one_colon(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """With one colon, `world_size` is where the slice stops. Only the first few prompts of the file would be answered.
    A step comes after a second colon."""
    return rows[rank:world_size]


@mistake("equal rows kept together")
def _by_value(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """`rows.index(row)` finds the first equal row, and not this one. All the copies of a prompt would go to one
    process, and their answers be gathered into the wrong places."""
    return [row for row in rows if rows.index(row) % world_size == rank]


SHARD = Exercise(
    reference=shard,
    examples=[
        (list("abcd"), 2),
        (list("abcde"), 2),
        (list("ab"), 3),
        ([7, 2, 4, 9], 3),
        (list("aab"), 1),
        (list("aab"), 2),
        ([], 2),
    ],
    draw=lambda rng: (_letters(rng, rng.randint(1, 11)), rng.randint(2, 5)),
    run=_every_shard,
    mistakes=[_padded, _tail_dropped, _blocks, _rank_ignored, _places, _one_colon, _by_value],
)


# gather


def gather(shards: list[list[Any]]) -> list[Any]:
    total = sum(map(len, shards))
    return [shards[row % len(shards)][row // len(shards)] for row in range(total)]


def _dealt(rows: Iterable[Any], world_size: int) -> Case:
    rows = list(rows)
    return ([shard(rows, rank, world_size) for rank in range(world_size)],)


@mistake("shards joined end to end")
def _concatenated(shards: list[list[Any]]) -> list[Any]:
    """You put all of rank 0's answers first. The count is right, so nothing would fail, and most answers would
    stand beside someone else's question."""
    return [answer for answers in shards for answer in answers]


@mistake("stopped at the shortest shard")
def _zipped(shards: list[list[Any]]) -> list[Any]:
    """You stopped when the shortest shard ran out, as `zip` does. The file's last rows are lost, and with fewer rows
    than processes all of them are."""
    return [answer for turn in zip(*shards, strict=False) for answer in turn]


@mistake("filler left in")
def _filled(shards: list[list[Any]]) -> list[Any]:
    """The None that evened out the shards is still there. The output would have more rows than the input."""
    return [answer for turn in zip_longest(*shards) for answer in turn]


@mistake("empty answers dropped")
def _truthy(shards: list[list[Any]]) -> list[Any]:
    """Your test for a missing answer also drops an empty one. A model can say its end token first, and every answer
    after that one would move up a row."""
    return [answer for answer in gather(shards) if answer]


@mistake("sorted by text")
def _sorted(shards: list[list[Any]]) -> list[Any]:
    """You sorted the answers themselves. Their order is that of the questions, which only their places in the
    shards can tell you."""
    return sorted(gather(shards))


@mistake("empty strings as filler")
def _filled_with_text(shards: list[list[Any]]) -> list[Any]:
    """You evened out the shards with "", which can't be told from an empty answer. The output would have more rows
    than the input."""
    return [answer for turn in zip_longest(*shards, fillvalue="") for answer in turn]


GATHER = Exercise(
    reference=gather,
    examples=[_dealt("ABCD", 2), _dealt("ABCDE", 2), _dealt("BA", 3), _dealt(["C", "", "A"], 2), _dealt("", 2)],
    draw=lambda rng: _dealt(rng.choices([*"ABCDEF", ""], k=rng.randint(1, 11)), rng.randint(1, 5)),
    mistakes=[_concatenated, _zipped, _filled, _truthy, _sorted, _filled_with_text],
)


# count_copies


def count_copies(prompts: list[list[int]]) -> list[int]:
    seen: Counter[tuple[int, ...]] = Counter()
    counts = []
    for prompt in prompts:
        counts.append(seen[tuple(prompt)])
        seen[tuple(prompt)] += 1
    return counts


def _draw_prompts(rng: random.Random) -> Case:
    first, second = rng.sample(range(1, 10), 2)
    kinds = [[first, second], [second, first], [first], [10 * first + second]]
    return ([list(prompt) for prompt in rng.choices(kinds, k=rng.randint(3, 8))],)


@mistake("later copies counted too")
def _whole_list(prompts: list[list[int]]) -> list[int]:
    """You counted the copies in the whole list, so each of them gets the same number and then the same seed.
    Ten copies of a prompt would give one sample ten times. Count only those before it."""
    return [prompts.count(prompt) - 1 for prompt in prompts]


@mistake("counted from 1")
def _from_one(prompts: list[list[int]]) -> list[int]:
    """You counted the prompt itself. The first copy must get 0, which is what it gets when it is asked alone, or its
    reply in a job would differ from its reply alone."""
    return [count + 1 for count in count_copies(prompts)]


@mistake("only neighbours counted")
def _neighbours(prompts: list[list[int]]) -> list[int]:
    """Your count starts again whenever the prompt changes. A file that repeats a whole list of questions ten times
    would get the same samples ten times."""
    return [count for _, run in groupby(prompts) for count, _ in enumerate(run)]


@mistake("seen or not seen")
def _only_once(prompts: list[list[int]]) -> list[int]:
    """Your count never passes 1. Ten copies of a prompt would give two different samples."""
    return [min(count, 1) for count in count_copies(prompts)]


@mistake("no copy ever found")
def _never_counted(prompts: list[list[int]]) -> list[int]:
    """Every count is 0, so ten copies of a prompt would give one sample ten times. Is the prompt itself ever counted?
    `Counter.update(prompt)` counts its ids, one by one."""
    return [0] * len(prompts)


@mistake("ids run together")
def _digits_joined(prompts: list[list[int]]) -> list[int]:
    """You joined the ids with nothing between them, so 3, 7 counts as a copy of 37. Adding one prompt to the file could
    change the answer to another. Use a tuple as the key."""
    return count_copies([[int("".join(map(str, prompt)))] for prompt in prompts])


COUNT_COPIES = Exercise(
    reference=count_copies,
    examples=[([[3, 7], [3, 7]],), ([[3, 7], [5], [3, 7], [3, 7]],), ([[3, 7], [7, 3], [37], [3]],), ([],)],
    draw=_draw_prompts,
    mistakes=[_whole_list, _from_one, _neighbours, _only_once, _never_counted, _digits_joined],
)


# request_seed

Arguments = tuple[int, list[int], int]


def _hash_elsewhere(value: object) -> int:
    """`hash` as another process computes it: the same for numbers, and different for anything that holds text."""
    return builtins.hash(("another process", value) if re.search("['\"]", repr(value)) else value)


def _seeds_agree(answer: Callable[..., Any], first: Arguments, second: Arguments, crowd: int = 0) -> dict[str, str]:
    here = answer(*first)
    with rebound(getattr(inspect.unwrap(answer), "__globals__", {}), {"hash": _hash_elsewhere}):
        there = answer(*second)
    for seed in (here, there):
        require(isinstance(seed, Integral), f"The seed should be an int, and yours is of type {type(seed).__name__}.")
        require(0 <= seed < 2**64, f"The seed should be from 0 to 2**64 - 1, and yours is {seed}. Keep fewer bytes.")
    repeats = crowd - len({answer(0, [token], 0) for token in range(crowd)})
    require(repeats <= 2, f"Of those prompts, {repeats} got the seed of an earlier one. Keep more bytes: up to 8 fit.")
    return {"seeds": "the same" if here == there else "different"}


def _show_calls(first: Arguments, second: Arguments, crowd: int = 0) -> dict[str, Any]:
    more = {"and then with the prompts": f"[0] to [{crowd - 1}]"} if crowd else {}
    return {"one process calls it with": first, "another calls it with": second, **more}


def _draw_calls(rng: random.Random) -> Case:
    seed, copies = rng.randrange(100), rng.randrange(5)
    prompt = rng.sample(range(10, 50_000), rng.randint(2, 6))
    others = [
        (seed, prompt, copies),
        (seed + 1, prompt, copies),
        (seed, prompt, copies + 1),
        (seed + 1, prompt, copies - 1) if copies else (seed, prompt[:-1], copies),
        (seed, prompt[::-1], copies),
        (seed, [*prompt[:-1], prompt[-1] + 1], copies),
    ]
    return (seed, prompt, copies), rng.choice(others)


@mistake("Python's hash of text")
def _salted(seed: int, prompt: list[int], copies_before: int) -> int:
    """Your seed is different in another process. Python's `hash` of a string is, by design, and so is anything drawn
    at random. The job would give new samples at every launch. Use `hashlib`."""
    return hash(repr((seed, prompt, copies_before))) % 2**63


@mistake("prompt left out")
def _no_prompt(seed: int, prompt: list[int], copies_before: int) -> int:
    """Different prompts get the same seed, and so the same run of random numbers. Their samples would be lucky or
    unlucky together, and an average over them would be less sure than it looks."""
    return request_seed(seed, [], copies_before)


@mistake("copies left out")
def _no_copies(seed: int, prompt: list[int], copies_before: int) -> int:
    """Copies of a prompt get the same seed. Asking ten times, to take a vote, would give one sample ten times."""
    return request_seed(seed, prompt, 0)


@mistake("job's seed left out")
def _no_seed(seed: int, prompt: list[int], copies_before: int) -> int:
    """The job's own seed changes nothing, so nobody could ask for a second set of samples."""
    return request_seed(0, prompt, copies_before)


@mistake("numbers added up")
def _added(seed: int, prompt: list[int], copies_before: int) -> int:
    """Different arguments can have the same sum. Seed 1's first copy is seed 0's second, so running the job again
    with the next seed would repeat nine samples in ten."""
    return seed + sum(prompt) + copies_before


@mistake("digits run together")
def _run_together(seed: int, prompt: list[int], copies_before: int) -> int:
    """You joined the numbers with nothing between them, so 1, 23 reads the same as 12, 3. Those requests would
    share their random numbers. `repr` of a tuple keeps them apart."""
    return zlib.crc32("".join(map(str, [seed, *prompt, copies_before])).encode())


REQUEST_SEED = Exercise(
    reference=request_seed,
    examples=[
        ((0, [3, 7], 0), (0, [3, 7], 0)),
        ((0, [3, 7], 0), (1, [3, 7], 0)),
        ((0, [3, 7], 0), (0, [3, 8], 0)),
        ((0, [3, 7], 0), (0, [3, 7], 1)),
        ((0, [3, 7], 1), (1, [3, 7], 0)),
        ((0, [3, 7], 0), (0, [7, 3], 0)),
        ((0, [1, 23], 0), (0, [12, 3], 0)),
        ((0, [3, 7], 0), (0, [3, 8], 0), 2000),
    ],
    draw=_draw_calls,
    draws=32,
    run=_seeds_agree,
    shown=_show_calls,
    note="The arguments are (seed, prompt, copies_before).",
    mistakes=[_salted, _no_prompt, _no_copies, _no_seed, _added, _run_together],
    lends=[_hash_elsewhere],
)


# in_order


def in_order(arrivals: Arrivals) -> Iterator[str]:
    """Not a generator itself: calling one runs no code, so an answer that only handed it on would go unnoticed."""
    return _released(arrivals)


def _released(arrivals: Arrivals) -> Iterator[str]:
    waiting, next_row = {}, 0
    for row, answer in arrivals:
        waiting[row] = answer
        while next_row in waiting:
            yield waiting.pop(next_row)
            next_row += 1


def _watch_arrivals(answer: Callable[..., Any], arrivals: list[tuple[int, str]]) -> dict[str, Any]:
    arrived: list[int] = []

    def one_at_a_time() -> Iterator[tuple[int, str]]:
        for row, text in arrivals:
            arrived.append(row)
            yield row, text

    answers = answer(one_at_a_time())
    require(isinstance(answers, Iterable), "It should yield the answers, and it gave nothing to loop over.")
    seen = [(text, len(arrived)) for text in islice(answers, 2 * len(arrivals) + 1)]
    for text, _ in seen:
        require(isinstance(text, str), f"It should yield each answer by itself, as a string, and it gave {text!r}.")
    return {"answers": [text for text, _ in seen], "timing": [count for _, count in seen]}


def _arriving(*rows: int) -> Case:
    return ([(row, "QWERTYUI"[row]) for row in rows],)


def _draw_arrivals(rng: random.Random) -> Case:
    rows = sorted(range(rng.randint(3, 8)), key=lambda row: row + rng.uniform(0, 4))
    if rng.random() < 0.25:
        rows.remove(rng.choice(rows))
    return ([(row, rng.choice([*"ABCDEF", ""])) for row in rows],)


@mistake("order of arrival")
def _as_they_come(arrivals: Arrivals) -> Iterator[str]:
    """You pass each answer on as it arrives. Short replies overtake long ones, so the file's order would change from
    run to run."""
    return (answer for _, answer in arrivals)


@mistake("waits for the end")
def _at_the_end(arrivals: Arrivals) -> Iterator[str]:
    """You read every arrival before you yield the first. A job would hold all its answers in memory, and its file
    would be empty until the last moment."""
    yield from (answer for _, answer in sorted(arrivals))


@mistake("one answer for each arrival")
def _one_at_a_time(arrivals: Arrivals) -> Iterator[str]:
    """An arrival can free a whole run of waiting answers, and you yield only the first. The file would fall behind,
    and lack its last rows. Use `while`, not `if`."""
    waiting, next_row = {}, 0
    for row, answer in arrivals:
        waiting[row] = answer
        if next_row in waiting:
            yield waiting.pop(next_row)
            next_row += 1


@mistake("a gap closed up")
def _gap_closed(arrivals: Arrivals) -> Iterator[str]:
    """When the arrivals end with a row missing, you yield the rows after it anyway. Each would stand one line too
    high in the file, beside the wrong question."""
    source, record = tee(arrivals)
    written = 0
    for answer in in_order(source):
        yield answer
        written += 1
    yield from (answer for _, answer in sorted(record)[written:])


@mistake("an empty answer taken for none")
def _stuck_at_empty(arrivals: Arrivals) -> Iterator[str]:
    """An empty string is false, so you go on waiting for a row that has arrived. One empty reply would hold back the
    rest of the file for ever. Ask whether the row is `in` the dict."""
    return in_order((row, answer) for row, answer in arrivals if answer)


@mistake("the newest answer repeated")
def _newest(arrivals: Arrivals) -> Iterator[str]:
    """For each row that was waiting, you yield the answer that has just arrived. The file would have the right length,
    and answers beside the wrong questions. Yield the one that you stored for that row."""
    latest = ""
    for _ in in_order((row, latest := answer) for row, answer in arrivals):
        yield latest


IN_ORDER = Exercise(
    reference=in_order,
    examples=[
        _arriving(0, 1),
        _arriving(1, 0, 2),
        _arriving(2, 0, 1, 3),
        _arriving(0, 2),
        ([(1, "A"), (0, "")],),
        _arriving(),
    ],
    draw=_draw_arrivals,
    run=_watch_arrivals,
    note="The timing says how many arrivals had been read when each answer was yielded.",
    mistakes=[_as_they_come, _at_the_end, _one_at_a_time, _gap_closed, _stuck_at_empty, _newest],
)


# rows_left


def _whole_lines(logs: list[str]) -> list[str]:
    return [line for log in logs for line in log.split("\n")[:-1]]


def _all_but(count: int, lines: Iterable[str]) -> list[int]:
    done = {json.loads(line)["row"] for line in lines}
    return [row for row in range(count) if row not in done]


def rows_left(count: int, logs: list[str]) -> list[int]:
    return _all_but(count, _whole_lines(logs))


def _log(*rows: int, text: str = "Yes") -> str:
    return "".join(json.dumps({"row": row, "text": text}) + "\n" for row in rows)


def _draw_logs(rng: random.Random) -> Case:
    count, world_size = rng.randint(3, 12), rng.randint(1, 3)
    rows = rng.sample(range(count), rng.randint(1, min(count, 6)))
    logs = [_log(*shard(rows, rank, world_size), text=rng.choice(["Yes", "", "a\n}"])) for rank in range(world_size)]
    return count, [log[: len(log) - rng.choice([0, 0, 1, rng.randint(2, 12)])] for log in logs]


@mistake("torn line parsed")
def _torn_parsed(count: int, logs: list[str]) -> list[int]:
    """You read a last line that has no newline. A kill can cut a line anywhere, and then the job would crash at every
    attempt to resume it."""
    return _all_but(count, (line for log in logs for line in log.splitlines()))


@mistake("line without its newline trusted")
def _unended_trusted(count: int, logs: list[str]) -> list[int]:
    """You count a line if it parses, even with no newline. The write never finished, so whatever was appended
    next would join that line, and neither could be read."""
    return rows_left(count, [log + "\n" * log.endswith('"}') for log in logs])


@mistake("lines counted")
def _lines_counted(count: int, logs: list[str]) -> list[int]:
    """You took the finished rows to be the first ones. Rows finish out of order, so some would be answered twice and
    others never."""
    return list(range(len(_whole_lines(logs)), count))


@mistake("resumed after the highest row")
def _after_highest(count: int, logs: list[str]) -> list[int]:
    """You go on after the highest row that is done. Slower rows before it were still running, and would never be
    answered."""
    return list(range(max((json.loads(line)["row"] for line in _whole_lines(logs)), default=-1) + 1, count))


@mistake("last line always dropped")
def _last_dropped(count: int, logs: list[str]) -> list[int]:
    """You drop each log's last line even when it is whole. That row would be answered again, and be in the logs
    twice."""
    return _all_but(count, (line for log in logs for line in log.splitlines()[:-1]))


@mistake("logs joined before splitting")
def _joined(count: int, logs: list[str]) -> list[int]:
    """You joined the logs, which glues one's torn line to the next one's first, and the resumed job would crash on
    that. Split each log by itself."""
    return rows_left(count, ["".join(logs)])


@mistake("in a set's order")
def _unsorted(count: int, logs: list[str]) -> list[int]:
    """A set has no order, though small numbers often come out rising. A resumed job could leave its first row until
    last, and all the others would wait to be written. Use `sorted`."""
    return list(set(rows_left(count, logs)))


ROWS_LEFT = Exercise(
    reference=rows_left,
    examples=[
        (3, [_log(0)]),
        (4, [_log(0, 2), ""]),
        (4, [_log(2, 0)[:-9]]),
        (3, [_log(0, 2)[:-9], _log(1)]),
        (2, [_log(0, 1)[:-1]]),
        (2, [_log(1), _log(0)]),
        (2, []),
        (9, [_log(0, 2, 4, 6), _log(3, 5, 7)]),
    ],
    draw=_draw_logs,
    shown=lambda count, logs: {"count": count, **{f"logs[{rank}]": log for rank, log in enumerate(logs)}},
    mistakes=[_torn_parsed, _unended_trusted, _lines_counted, _after_highest, _last_dropped, _joined, _unsorted],
)

EXERCISES = [SHARD, GATHER, COUNT_COPIES, REQUEST_SEED, IN_ORDER, ROWS_LEFT]
