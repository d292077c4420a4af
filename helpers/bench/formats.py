"""Each weight format of the fast decoder beside llama.cpp's format of the same size. Both are fed token ids."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from helpers.backends.fast.memory import return_freed_memory
from helpers.bench import bandwidth, contenders, quality
from helpers.bench.contenders import LLAMA_CPP, PEERS, Runner
from helpers.bench.decoding import WEIGHTS
from helpers.bench.feeding import ONE_ROW, Steps
from helpers.bench.llama_cpp import LlamaSession
from helpers.bench.prompts import corpus
from helpers.bench.subject import Subject
from helpers.bench.timing import Figure, Trial, best_setting, in_turn, progress
from helpers.errors import UsageError
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.limits import context_length

DEFAULT = ["fast", "llama.cpp F16", "fast w8", "llama.cpp Q8_0", "fast w8a8", "llama.cpp Q4_0", "fast w4"]
"""In the order of their turns, so that each contender runs next to its peer."""
ONE_ROW_TITLE = "1 row"


def measure(subject: Subject, names: Sequence[str]) -> Iterator[Figure]:
    if not subject.is_random and Checkpoint.find(subject.model).quantized:
        raise UsageError(
            f"{subject.model} is already quantized, and the formats section rounds the weights itself; "
            "pass the original model, or time this one with --only decode."
        )
    reference = quality.reference_for(subject)
    subject = subject.on_disk()
    runners = _start(subject, names)
    yield from (Figure(name, WEIGHTS, "MB", [runner.bytes_read / 1e6]) for name, runner in runners.items())
    yield from quality.measure(reference, runners)
    del reference

    checkpoint = Checkpoint.find(subject.model)
    ids = checkpoint.load_tokenizer().encode(corpus(), verbose=False)
    for title, (steps, rounds) in workloads(subject, context_length(checkpoint.text_config)).items():
        progress(title)
        yield from _race(title, steps, rounds * subject.repeats, runners, ids, subject)


def workloads(subject: Subject, max_length: int) -> dict[str, tuple[Steps, int]]:
    """Return each workload, with its rounds for each repeat. Samples are short, because the machine's speed drifts."""
    width = min(subject.scaled(512), max_length)
    found = {
        ONE_ROW_TITLE: (ONE_ROW, 5),
        "4 rows": (ONE_ROW._replace(rows=4, num_steps=3), 2),
        "16 rows": (ONE_ROW._replace(rows=16, num_steps=2), 3),
        f"prefill of {width}": (Steps(rows=1, context=0, num_steps=1, width=width), 2),
    }
    if subject.long_context:
        num_steps = 3
        context = min(subject.scaled(subject.long_context), max_length - num_steps - 1)
        found[f"1 row at {context:,} tokens"] = (Steps(1, context, num_steps), 3)
    return found


def _start(subject: Subject, names: Sequence[str]) -> dict[str, Runner]:
    """Convert every file before loading any contender, since converting needs memory too."""
    ready = []
    for name in dict.fromkeys(names):
        progress(f"{name}: starting")
        try:
            if name not in (*PEERS, *LLAMA_CPP):
                raise UsageError("only the fast decoder, packages and llama.cpp take part in formats")
            contenders.prepare(name, subject)
            ready.append(name)
        except UsageError as error:
            progress(f"  left out: {error}")
    if not ready:
        raise UsageError("No contender can take part in formats; add --contender fast, or leave --contender out.")
    return_freed_memory()
    return {name: contenders.start(name, subject) for name in ready}


def _race(
    title: str, steps: Steps, rounds: int, runners: Mapping[str, Runner], ids: Sequence[int], subject: Subject
) -> Iterator[Figure]:
    trials = _trials(steps, runners, ids)
    if title == ONE_ROW_TITLE:
        trials |= bandwidth.trials(subject.device, subject.scaled(1024))
    measured = in_turn(trials, rounds, quiet=True)
    if title == ONE_ROW_TITLE:
        yield bandwidth.figure(measured)
    for name in runners:
        setting, samples = best_setting(measured, name)
        yield Figure(name, title, "tok/s", samples, PEERS.get(name), ops=setting or None)


def _trials(steps: Steps, runners: Mapping[str, Runner], ids: Sequence[int]) -> dict[tuple[str, str], Trial]:
    """Fill a context for each setting of each contender.

    llama.cpp's formats share one prefill, which saves minutes: a step's time doesn't depend on the cached values.
    """
    trials: dict[tuple[str, str], Trial] = {}
    filled: dict[str, LlamaSession] = {}
    for runner in runners.values():
        runner.forget_prefixes()  # Give back the previous workload's memory.
    return_freed_memory()
    for name, runner in runners.items():
        for setting, open_session in runner.sessions.items():
            session = open_session(steps.rows, steps.length)
            if isinstance(session, LlamaSession) and filled.setdefault(setting, session) is not session:
                session.copy_from(filled[setting])
            else:
                steps.fill(session, ids)
            trials[name, setting] = partial(steps.speed, session, ids)
    return trials
