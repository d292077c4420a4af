"""Lesson 11's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import zlib
from collections.abc import Iterator
from itertools import groupby, tee
from typing import Any

from helpers.course.checking import Mistakes
from helpers.course.checks.many_processes.reference import (
    Arrivals,
    count_copies,
    gather,
    in_order,
    request_seed,
    rows_done,
    rows_left,
)

# shard

for_shard = Mistakes()


@for_shard("shards padded to one length")
def _padded(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """You filled the short shards with rows from the start of the list, as DistributedSampler does. Those rows would be
    answered twice, and would count twice in any score."""
    return (rows * world_size)[rank : len(rows) + -len(rows) % world_size : world_size]


@for_shard("leftover rows dropped")
def _tail_dropped(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """Every process gets the same number of rows, and the rows after the last full round go to no process. The last few
    prompts of the file would never be answered, and no error would tell you."""
    return rows[rank : len(rows) - len(rows) % world_size : world_size]


@for_shard("blocks of neighbours")
def _blocks(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """You cut the rows into blocks of neighbours. No row is lost, but in a file that is sorted by length, one process
    would get all the long prompts and finish long after the others. Deal the rows in turn."""
    size = -(-len(rows) // world_size)
    return rows[rank * size : (rank + 1) * size]


@for_shard("equal rows kept together")
def _by_value(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """Every copy of a row goes to the rank of its first copy, which is the one that `rows.index` finds. The answers
    would be gathered into the wrong places. Deal each row by its own position."""
    return [row for row in rows if rows.index(row) % world_size == rank]


# gather

for_gather = Mistakes()


@for_gather("shards joined end to end")
def _concatenated(shards: list[list[Any]]) -> list[Any]:
    """You put all of rank 0's answers first. The number of answers is right, so nothing would raise an error, but most
    answers would be paired with the wrong question."""
    return [answer for answers in shards for answer in answers]


@for_gather("stopped at the shortest shard")
def _zipped(shards: list[list[Any]]) -> list[Any]:
    """You stop when the shortest shard runs out, as `zip` does. The answers to the file's last rows are lost. With
    fewer rows than processes, all the answers are lost."""
    return [answer for turn in zip(*shards, strict=False) for answer in turn]


@for_gather("empty answers dropped")
def _truthy(shards: list[list[Any]]) -> list[Any]:
    """Your result leaves out every empty string. An empty string is false in an `if`, but it is still an answer: a
    model can choose its end token first. Every later answer would then move up by one row."""
    return [answer for answer in gather(shards) if answer]


# count_copies

for_count_copies = Mistakes()


@for_count_copies("later copies counted too")
def _whole_list(prompts: list[list[int]]) -> list[int]:
    """You count the copies in the whole list, so every copy of a prompt gets the same number, and then the same seed.
    Ten copies would give one sample ten times. Count only the earlier copies."""
    return [prompts.count(prompt) - 1 for prompt in prompts]


@for_count_copies("only neighbours counted")
def _neighbours(prompts: list[list[int]]) -> list[int]:
    """Your count starts again whenever the prompt changes. A file that repeats a whole list of questions ten times
    would get the same samples ten times."""
    return [count for _, run in groupby(prompts) for count, _ in enumerate(run)]


@for_count_copies("ids run together")
def _digits_joined(prompts: list[list[int]]) -> list[int]:
    """You treat prompts with the same digits as copies, so [3, 7] counts as a copy of [37]. Adding one prompt to the
    file could then change the answer to a different prompt. Compare the ids themselves, with a tuple as the key."""
    return count_copies([[int("".join(map(str, prompt)))] for prompt in prompts])


# request_seed

for_request_seed = Mistakes()


@for_request_seed("Python's hash of text")
def _salted(seed: int, prompt: list[int], copies_before: int) -> int:
    """Your seed changes in another process, because Python's `hash` of a string is different in every process. The job
    would give new samples at every launch. Use `hashlib`."""
    return hash(repr((seed, prompt, copies_before))) % 2**63


@for_request_seed("copies left out")
def _no_copies(seed: int, prompt: list[int], copies_before: int) -> int:
    """Your seed ignores `copies_before`, so all the copies of a prompt get the same seed. Ten copies would give one
    sample ten times."""
    return request_seed(seed, prompt, 0)


@for_request_seed("numbers added up")
def _added(seed: int, prompt: list[int], copies_before: int) -> int:
    """Arguments with the same sum get the same seed. The first copy under seed 1 matches the second copy under seed 0.
    With ten copies, running the job again with the next seed would repeat nine of the samples. Hash the `repr` of all
    three arguments."""
    return seed + sum(prompt) + copies_before


@for_request_seed("copies added to the seed")
def _copies_added(seed: int, prompt: list[int], copies_before: int) -> int:
    """Your result depends only on the sum of `seed` and `copies_before`, so the first copy under seed 1 matches the
    second copy under seed 0. With ten copies, running the job again with the next seed would repeat nine of the
    samples. Keep the two numbers separate."""
    return request_seed(seed + copies_before, prompt, 0)


@for_request_seed("digits run together")
def _run_together(seed: int, prompt: list[int], copies_before: int) -> int:
    """Numbers with the same digits give the same seed, as if they were joined with nothing between them: 1, 23 reads
    like 12, 3. Those requests would share their random numbers. `repr` of a tuple keeps them apart."""
    return zlib.crc32("".join(map(str, [seed, *prompt, copies_before])).encode())


# in_order

for_in_order = Mistakes()


@for_in_order("order of arrival")
def _as_they_come(arrivals: Arrivals) -> Iterator[str]:
    """You yield each answer as soon as it arrives. Short replies finish before long ones, so the file's order would not
    match the questions, and would change from run to run."""
    return (answer for _, answer in arrivals)


@for_in_order("waits for the end")
def _at_the_end(arrivals: Arrivals) -> Iterator[str]:
    """You read every arrival before you yield the first. A job would hold all its answers in memory, and its file
    would be empty until the last moment."""
    yield from in_order(list(arrivals))


@for_in_order("a gap closed up")
def _gap_closed(arrivals: Arrivals) -> Iterator[str]:
    """When the arrivals end with a row missing, you still yield the rows after it. Those answers would be written too
    early in the file, and be paired with the wrong questions."""
    source, record = tee(arrivals)
    written = 0
    for answer in in_order(source):
        yield answer
        written += 1
    yield from (answer for _, answer in sorted(record)[written:])


@for_in_order("an empty answer taken for none")
def _stuck_at_empty(arrivals: Arrivals) -> Iterator[str]:
    """When a row's answer is the empty string, you keep waiting for that row, so no later row is ever written. An empty
    string is false in an `if`. Test whether the row has arrived, and not whether its answer is true."""
    return in_order((row, answer) for row, answer in arrivals if answer)


# rows_left

for_rows_left = Mistakes()


@for_rows_left("line without its newline trusted")
def _unended_trusted(count: int, logs: list[str]) -> list[int]:
    """You count a last line that is complete JSON but has no newline. That write never finished. The next line to be
    added would be joined to this line, and then neither could be read."""
    return rows_left(count, [log + "\n" * log.endswith('"}') for log in logs])


@for_rows_left("lines counted")
def _lines_counted(count: int, logs: list[str]) -> list[int]:
    """You count the finished lines, and assume that they belong to the first rows. But rows finish out of order, so
    some rows would be answered twice and others never. Read each line's row number."""
    return list(range(len(rows_done(logs)), count))


@for_rows_left("resumed after the highest row")
def _after_highest(count: int, logs: list[str]) -> list[int]:
    """You resume after the highest row that is done. Some slower rows before that row were still running, and they
    would never be answered."""
    return list(range(max(rows_done(logs), default=-1) + 1, count))


@for_rows_left("last line always dropped")
def _last_dropped(count: int, logs: list[str]) -> list[int]:
    """You drop each log's last line even when it is whole. That row would be answered again, and be in the logs
    twice."""
    return rows_left(count, [log.removesuffix("\n") for log in logs])
