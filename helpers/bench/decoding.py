"""One request at a time, for every contender. They are all held in memory, so that they can take turns."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from helpers.bench import contenders, machine
from helpers.bench.contenders import BASELINE, PEERS, Runner
from helpers.bench.subject import Subject, prose
from helpers.bench.timing import Figure, in_turn, progress, seconds, time_on
from helpers.errors import UsageError

DECODE, WEIGHTS = "decode", "weights"
PROMPT_TOKENS = 38


def measure(subject: Subject, names: Sequence[str]) -> Iterator[Figure]:
    names = list(dict.fromkeys([BASELINE, *names]))
    for name in list(names):
        progress(f"{name}: starting")
        try:
            yield from _alone(name, subject)
        except UsageError as error:
            if name == BASELINE:
                raise
            progress(f"  left out: {error}")
            names.remove(name)

    runners = {name: contenders.start(name, subject) for name in names}
    yield from _agreement(runners, subject)
    trials = {
        (name, quantity): trial for name in names for quantity, trial in _trials(name, runners[name], subject).items()
    }
    for (name, quantity), samples in in_turn(trials, subject.repeats).items():
        yield Figure(name, quantity, "tok/s", samples, BASELINE)


def _alone(name: str, subject: Subject) -> list[Figure]:
    """Start-up time and memory mean something only in a process that holds nothing else."""
    if obstacle := contenders.obstacle(name, subject):
        raise UsageError(obstacle)
    contenders.prepare(name, subject)
    if "compiled" in name:  # Its start is a compile, which would be paid for twice.
        return []
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(_start_and_decode, name, subject).result()


def _start_and_decode(name: str, subject: Subject) -> list[Figure]:
    time_on(subject.device)
    begun = time.perf_counter()
    runner = contenders.start(name, subject)
    prompts = [prose(runner.tokenizer, PROMPT_TOKENS)]
    runner.generate(prompts, 1, False)
    started = time.perf_counter() - begun
    machine.reset_peak_memory(subject.device)
    runner.generate(prompts, subject.size(16), False)
    memory = machine.peak_megabytes(subject.device)
    return [Figure(name, "load and first token", "s", [started]), Figure(name, "peak memory", "MB", [memory])]


def _agreement(runners: dict[str, Runner], subject: Subject) -> Iterator[Figure]:
    """A fast wrong answer is worth nothing. This also warms every contender up."""
    baseline: list[int] = []
    for name, runner in runners.items():
        progress(f"{name}: warming up")
        reply = runner.generate([prose(runner.tokenizer, PROMPT_TOKENS)], subject.size(32), False)[0]
        baseline = baseline or reply
        agreed = next((index for index, token in enumerate(reply) if token != baseline[index]), len(reply))
        yield Figure(name, "first tokens that equal the baseline's", f"of {len(reply)}", [agreed])
        yield Figure(name, WEIGHTS, "MB", [runner.weight_bytes / 1e6])


def _trials(name: str, runner: Runner, subject: Subject) -> dict[str, Callable[[], float]]:
    # The slow contenders get fewer tokens. Their speed hardly depends on the position, and it spares minutes.
    new_tokens = subject.size(128 if name in PEERS or name in PEERS.values() else 32)
    decoding = partial(_decode_rate, runner, new_tokens)
    short, long = ([prose(runner.tokenizer, length)] for length in (PROMPT_TOKENS, subject.size(512)))
    trials: dict[str, Callable[[], float]] = {DECODE: partial(decoding, short)}
    if "compiled" not in name:  # Each new shape would be another compile.
        trials["prefill"] = lambda: subject.size(512) / seconds(lambda: runner.generate(long, 1, False))
    if name == BASELINE or name in PEERS:
        trials["sampled"] = partial(decoding, short, sample=True)
    if name in PEERS:
        batch = [prose(runner.tokenizer, PROMPT_TOKENS, start=100 * row) for row in range(4)]
        trials["batch of 4"] = partial(decoding, batch)
        trials["at position 1,000"] = partial(decoding, [prose(runner.tokenizer, subject.size(1000) - new_tokens // 2)])
    return trials


def _decode_rate(runner: Runner, new_tokens: int, prompts: list[str], sample: bool = False) -> float:
    """Tokens a second after the first: the time of a whole call, less that of a call for one token."""
    whole, first = (seconds(partial(runner.generate, prompts, count, sample)) for count in (new_tokens, 1))
    return len(prompts) * (new_tokens - 1) / (whole - first)
