"""One request at a time, for every contender. All the contenders are held in memory, so that they can take turns."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from helpers.bench import bandwidth, contenders, machine, quality
from helpers.bench.contenders import BASELINE, PEERS, Runner
from helpers.bench.prompts import prose, short_prompts
from helpers.bench.subject import Subject
from helpers.bench.timing import Figure, Trial, in_fresh_process, in_turn, progress, time_on
from helpers.errors import UsageError

DECODE, WEIGHTS = "decode", "weights"


def measure(subject: Subject, names: Sequence[str]) -> Iterator[Figure]:
    names = list(dict.fromkeys([BASELINE, *names]))
    for name in list(names):
        progress(f"{name}: starting")
        try:
            contenders.prepare(name, subject)
            if "compiled" not in name:  # Another process would have to compile the model again.
                yield from in_fresh_process(_startup_and_memory, name, subject)
        except UsageError as error:
            if name == BASELINE:
                raise
            progress(f"  left out: {error}")
            names.remove(name)

    reference = quality.reference_for(subject)
    runners = {name: contenders.start(name, subject) for name in names}
    yield from quality.measure(reference, runners)
    del reference
    yield from agreement(runners, subject)
    trials = bandwidth.trials(subject.device, subject.scaled(1024))
    for name, runner in runners.items():
        yield Figure(name, WEIGHTS, "MB", [runner.bytes_read / 1e6])
        trials |= {(name, quantity): trial for quantity, trial in trials_of(name, runner, subject).items()}
    measured = in_turn(trials, subject.repeats)
    yield bandwidth.figure(measured)
    for (name, quantity), samples in measured.items():
        if name in runners:
            yield Figure(name, quantity, "tok/s", samples, BASELINE)


def _startup_and_memory(name: str, subject: Subject) -> list[Figure]:
    time_on(subject.device)
    start = time.perf_counter()
    runner = contenders.start(name, subject)
    prompts = short_prompts(runner.tokenizer)
    runner.generate(prompts, 1, False)
    startup = time.perf_counter() - start
    runner.forget_prefixes()
    machine.reset_peak_memory(subject.device)
    runner.generate(prompts, subject.scaled(16), False)
    memory = machine.peak_megabytes(subject.device)
    return [Figure(name, "load and first token", "s", [startup]), Figure(name, "peak memory", "MB", [memory])]


def agreement(runners: dict[str, Runner], subject: Subject) -> Iterator[Figure]:
    """Count each runner's greedy tokens up to the first that differs from the baseline's. This is also the warm-up."""
    replies = {}
    for name, runner in runners.items():
        progress(f"{name}: warming up")
        replies[name] = runner.generate(short_prompts(runner.tokenizer), subject.scaled(32), False)[0]
    for name, reply in replies.items():
        num_equal = next((index for index, token in enumerate(reply) if token != replies[BASELINE][index]), len(reply))
        yield Figure(name, "first tokens that equal the baseline's", f"of {len(reply)}", [num_equal])


def trials_of(name: str, runner: Runner, subject: Subject) -> dict[str, Trial]:
    """Return a trial for each speed that is measured of this contender."""
    # The slow contenders make fewer tokens, which saves minutes. Their speed hardly depends on the position.
    is_fast = name in PEERS or name in contenders.LLAMA_CPP
    new_tokens = subject.scaled(128 if is_fast else 32)
    decode = partial(_decode_rate, runner, new_tokens)
    short = short_prompts(runner.tokenizer)
    trials: dict[str, Trial] = {DECODE: partial(decode, short)}
    if "compiled" not in name:  # Each new shape would be compiled again.
        trials["prefill"] = partial(_prefill_rate, runner, subject.scaled(512))
    if name == BASELINE or name in PEERS:
        trials["sampled"] = partial(decode, short, sample=True)
    if name in PEERS:
        long_prompt = prose(runner.tokenizer, subject.scaled(1000) - new_tokens // 2)
        trials["batch of 4"] = partial(decode, short_prompts(runner.tokenizer, 4))
        trials["at position 1,000"] = partial(decode, [long_prompt])
    return trials


def _prefill_rate(runner: Runner, length: int) -> float:
    return length / runner.time([prose(runner.tokenizer, length)], 1)


def _decode_rate(runner: Runner, new_tokens: int, prompts: list[str], sample: bool = False) -> float:
    """Return tokens a second after the first token, by subtracting the time of a call that makes only one."""
    whole_call = runner.time(prompts, new_tokens, sample)
    first_token = runner.time(prompts, 1, sample)
    return len(prompts) * (new_tokens - 1) / (whole_call - first_token)
