"""Lesson 11's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import json
import zlib
from collections.abc import Iterator
from itertools import groupby, tee, zip_longest
from typing import Any

from helpers.course.checking import Mistakes
from helpers.course.checks.many_processes.reference import (
    Arrivals,
    all_but,
    count_copies,
    gather,
    in_order,
    request_seed,
    rows_left,
    whole_lines,
)

# shard

for_shard = Mistakes()


@for_shard("shards padded to one length")
def _padded(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """You filled the short shards with rows from the start, as DistributedSampler does. Those rows are answered
    twice, and count twice in any score."""
    return (rows * world_size)[rank : len(rows) + -len(rows) % world_size : world_size]


@for_shard("leftover rows dropped")
def _tail_dropped(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """You gave every process the same number of rows, rounding down. The last few prompts of the file would never
    be answered, and nothing would say so."""
    return rows[rank : len(rows) - len(rows) % world_size : world_size]


@for_shard("blocks of neighbours")
def _blocks(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """You cut the rows into blocks. None is lost, but in a file that is sorted by length one process would get
    all the long prompts, and the others would wait for it. Deal them in turn."""
    size = -(-len(rows) // world_size)
    return rows[rank * size : (rank + 1) * size]


@for_shard("rank ignored")
def _rank_ignored(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """Every process starts from the first row. They would all answer the same prompts, and the rest would get no
    answer. Start from `rank`."""
    return rows[::world_size]


@for_shard("places for rows")
def _places(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """You returned places in the list, and not what is in them. A resumed job shards only the rows that are left,
    so it would answer the first rows of the file again."""
    return list(range(rank, len(rows), world_size))


@for_shard("stop for step")
def _one_colon(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """With one colon, `world_size` is where the slice stops. Only the first few prompts of the file would be answered.
    A step comes after a second colon."""
    return rows[rank:world_size]


@for_shard("equal rows kept together")
def _by_value(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """`rows.index(row)` finds the first equal row, and not this one. All the copies of a prompt would go to one
    process, and their answers be gathered into the wrong places."""
    return [row for row in rows if rows.index(row) % world_size == rank]


# gather

for_gather = Mistakes()


@for_gather("shards joined end to end")
def _concatenated(shards: list[list[Any]]) -> list[Any]:
    """You put all of rank 0's answers first. The count is right, so nothing would fail, and most answers would
    stand beside someone else's question."""
    return [answer for answers in shards for answer in answers]


@for_gather("stopped at the shortest shard")
def _zipped(shards: list[list[Any]]) -> list[Any]:
    """You stopped when the shortest shard ran out, as `zip` does. The file's last rows are lost, and with fewer rows
    than processes all of them are."""
    return [answer for turn in zip(*shards, strict=False) for answer in turn]


@for_gather("filler left in")
def _filled(shards: list[list[Any]]) -> list[Any]:
    """The None that evened out the shards is still there. The output would have more rows than the input."""
    return [answer for turn in zip_longest(*shards) for answer in turn]


@for_gather("empty answers dropped")
def _truthy(shards: list[list[Any]]) -> list[Any]:
    """Your test for a missing answer also drops an empty one. A model can say its end token first, and every answer
    after that one would move up a row."""
    return [answer for answer in gather(shards) if answer]


@for_gather("sorted by text")
def _sorted(shards: list[list[Any]]) -> list[Any]:
    """You sorted the answers themselves. Their order is that of the questions, which only their places in the
    shards can tell you."""
    return sorted(gather(shards))


@for_gather("empty strings as filler")
def _filled_with_text(shards: list[list[Any]]) -> list[Any]:
    """You evened out the shards with "", which can't be told from an empty answer. The output would have more rows
    than the input."""
    return [answer for turn in zip_longest(*shards, fillvalue="") for answer in turn]


# count_copies

for_count_copies = Mistakes()


@for_count_copies("later copies counted too")
def _whole_list(prompts: list[list[int]]) -> list[int]:
    """You counted the copies in the whole list, so each of them gets the same number and then the same seed.
    Ten copies of a prompt would give one sample ten times. Count only those before it."""
    return [prompts.count(prompt) - 1 for prompt in prompts]


@for_count_copies("counted from 1")
def _from_one(prompts: list[list[int]]) -> list[int]:
    """You counted the prompt itself. The first copy must get 0, which is what it gets when it is asked alone, or its
    reply in a job would differ from its reply alone."""
    return [count + 1 for count in count_copies(prompts)]


@for_count_copies("only neighbours counted")
def _neighbours(prompts: list[list[int]]) -> list[int]:
    """Your count starts again whenever the prompt changes. A file that repeats a whole list of questions ten times
    would get the same samples ten times."""
    return [count for _, run in groupby(prompts) for count, _ in enumerate(run)]


@for_count_copies("seen or not seen")
def _only_once(prompts: list[list[int]]) -> list[int]:
    """Your count never passes 1. Ten copies of a prompt would give two different samples."""
    return [min(count, 1) for count in count_copies(prompts)]


@for_count_copies("no copy ever found")
def _never_counted(prompts: list[list[int]]) -> list[int]:
    """Every count is 0, so ten copies of a prompt would give one sample ten times. Is the prompt itself ever counted?
    `Counter.update(prompt)` counts its ids, one by one."""
    return [0] * len(prompts)


@for_count_copies("ids run together")
def _digits_joined(prompts: list[list[int]]) -> list[int]:
    """You joined the ids with nothing between them, so 3, 7 counts as a copy of 37. Adding one prompt to the file could
    change the answer to another. Use a tuple as the key."""
    return count_copies([[int("".join(map(str, prompt)))] for prompt in prompts])


# request_seed

for_request_seed = Mistakes()


@for_request_seed("Python's hash of text")
def _salted(seed: int, prompt: list[int], copies_before: int) -> int:
    """Your seed is different in another process. Python's `hash` of a string is, by design, and so is anything drawn
    at random. The job would give new samples at every launch. Use `hashlib`."""
    return hash(repr((seed, prompt, copies_before))) % 2**63


@for_request_seed("prompt left out")
def _no_prompt(seed: int, prompt: list[int], copies_before: int) -> int:
    """Different prompts get the same seed, and so the same run of random numbers. Their samples would be lucky or
    unlucky together, and an average over them would be less sure than it looks."""
    return request_seed(seed, [], copies_before)


@for_request_seed("copies left out")
def _no_copies(seed: int, prompt: list[int], copies_before: int) -> int:
    """Copies of a prompt get the same seed. Asking ten times, to take a vote, would give one sample ten times."""
    return request_seed(seed, prompt, 0)


@for_request_seed("job's seed left out")
def _no_seed(seed: int, prompt: list[int], copies_before: int) -> int:
    """The job's own seed changes nothing, so nobody could ask for a second set of samples."""
    return request_seed(0, prompt, copies_before)


@for_request_seed("numbers added up")
def _added(seed: int, prompt: list[int], copies_before: int) -> int:
    """Different arguments can have the same sum. Seed 1's first copy is seed 0's second, so running the job again
    with the next seed would repeat nine samples in ten."""
    return seed + sum(prompt) + copies_before


@for_request_seed("digits run together")
def _run_together(seed: int, prompt: list[int], copies_before: int) -> int:
    """You joined the numbers with nothing between them, so 1, 23 reads the same as 12, 3. Those requests would
    share their random numbers. `repr` of a tuple keeps them apart."""
    return zlib.crc32("".join(map(str, [seed, *prompt, copies_before])).encode())


# in_order

for_in_order = Mistakes()


@for_in_order("order of arrival")
def _as_they_come(arrivals: Arrivals) -> Iterator[str]:
    """You pass each answer on as it arrives. Short replies overtake long ones, so the file's order would change from
    run to run."""
    return (answer for _, answer in arrivals)


@for_in_order("waits for the end")
def _at_the_end(arrivals: Arrivals) -> Iterator[str]:
    """You read every arrival before you yield the first. A job would hold all its answers in memory, and its file
    would be empty until the last moment."""
    yield from (answer for _, answer in sorted(arrivals))


@for_in_order("one answer for each arrival")
def _one_at_a_time(arrivals: Arrivals) -> Iterator[str]:
    """An arrival can free a whole run of waiting answers, and you yield only the first. The file would fall behind,
    and lack its last rows. Use `while`, not `if`."""
    waiting, next_row = {}, 0
    for row, answer in arrivals:
        waiting[row] = answer
        if next_row in waiting:
            yield waiting.pop(next_row)
            next_row += 1


@for_in_order("a gap closed up")
def _gap_closed(arrivals: Arrivals) -> Iterator[str]:
    """When the arrivals end with a row missing, you yield the rows after it anyway. Each would stand one line too
    high in the file, beside the wrong question."""
    source, record = tee(arrivals)
    written = 0
    for answer in in_order(source):
        yield answer
        written += 1
    yield from (answer for _, answer in sorted(record)[written:])


@for_in_order("an empty answer taken for none")
def _stuck_at_empty(arrivals: Arrivals) -> Iterator[str]:
    """An empty string is false, so you go on waiting for a row that has arrived. One empty reply would hold back the
    rest of the file for ever. Ask whether the row is `in` the dict."""
    return in_order((row, answer) for row, answer in arrivals if answer)


@for_in_order("the newest answer repeated")
def _newest(arrivals: Arrivals) -> Iterator[str]:
    """For each row that was waiting, you yield the answer that has just arrived. The file would have the right length,
    and answers beside the wrong questions. Yield the one that you stored for that row."""
    latest = ""
    for _ in in_order((row, latest := answer) for row, answer in arrivals):
        yield latest


# rows_left

for_rows_left = Mistakes()


@for_rows_left("torn line parsed")
def _torn_parsed(count: int, logs: list[str]) -> list[int]:
    """You read a last line that has no newline. A kill can cut a line anywhere, and then the job would crash at every
    attempt to resume it."""
    return all_but(count, (line for log in logs for line in log.splitlines()))


@for_rows_left("line without its newline trusted")
def _unended_trusted(count: int, logs: list[str]) -> list[int]:
    """You count a line if it parses, even with no newline. The write never finished, so whatever was appended
    next would join that line, and neither could be read."""
    return rows_left(count, [log + "\n" * log.endswith('"}') for log in logs])


@for_rows_left("lines counted")
def _lines_counted(count: int, logs: list[str]) -> list[int]:
    """You took the finished rows to be the first ones. Rows finish out of order, so some would be answered twice and
    others never."""
    return list(range(len(whole_lines(logs)), count))


@for_rows_left("resumed after the highest row")
def _after_highest(count: int, logs: list[str]) -> list[int]:
    """You go on after the highest row that is done. Slower rows before it were still running, and would never be
    answered."""
    return list(range(max((json.loads(line)["row"] for line in whole_lines(logs)), default=-1) + 1, count))


@for_rows_left("last line always dropped")
def _last_dropped(count: int, logs: list[str]) -> list[int]:
    """You drop each log's last line even when it is whole. That row would be answered again, and be in the logs
    twice."""
    return all_but(count, (line for log in logs for line in log.splitlines()[:-1]))


@for_rows_left("logs joined before splitting")
def _joined(count: int, logs: list[str]) -> list[int]:
    """You joined the logs, which glues one's torn line to the next one's first, and the resumed job would crash on
    that. Split each log by itself."""
    return rows_left(count, ["".join(logs)])


@for_rows_left("in a set's order")
def _unsorted(count: int, logs: list[str]) -> list[int]:
    """A set has no order, though small numbers often come out rising. A resumed job could leave its first row until
    last, and all the others would wait to be written. Use `sorted`."""
    return list(set(rows_left(count, logs)))
