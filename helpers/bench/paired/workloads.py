"""The calls that are timed on both checkouts: one for each speed of our code that the ordinary sections report.

Replies are shorter than in those sections, because many short pairs cancel the machine's drift better than a few long.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from helpers.bench import prompts
from helpers.bench.contenders import PEERS
from helpers.bench.paired.checkout import Checkout, started
from helpers.bench.subject import Subject
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.limits import context_length


class Sample(NamedTuple):
    seconds: float
    replies: list[list[int]]


@dataclass
class Workload:
    contender: str
    quantity: str
    arguments: dict[str, Any]
    method: str = "generate"
    decode_only: bool = False
    """Whether to subtract the time of the same call for one token."""
    ignore_eos: bool = True
    draft_model: str | None = None

    def run(self, checkout: Checkout) -> Sample:
        model = checkout.model(self.contender, self.ignore_eos)
        arguments = self.arguments | {"model": model}
        if self.draft_model:
            arguments["draft"] = model | {"name_or_path": self.draft_model}
        if self.method == "start":
            with started(checkout.root, checkout.subject) as fresh:
                return Sample(*fresh.call("start", **arguments))
        seconds, replies = checkout.call(self.method, **arguments)
        if self.decode_only:
            first_token, _ = checkout.call(self.method, **arguments | {"max_new_tokens": 1})
            seconds = max(seconds - first_token, 1e-6)  # On a tiny model, noise can make the difference negative.
        return Sample(seconds, replies)


class Workloads:
    """Each section is the method of the same name."""

    def __init__(self, subject: Subject, contenders: Sequence[str], draft_model: str | None) -> None:
        self.contenders = contenders
        self.draft_model = draft_model
        self.scaled = subject.scaled
        checkpoint = Checkpoint.find(subject.model)
        self.context_length = context_length(checkpoint.text_config)
        self.tokenizer = checkpoint.load_tokenizer()

    def decode(self) -> Iterator[Workload]:
        for name in self.contenders:
            new_tokens = self.scaled(32 if name in PEERS else 8)
            short = _call(prompts.short_prompts(self.tokenizer), new_tokens)
            yield Workload(name, "decode", short, decode_only=True)
            yield Workload(name, "prefill", _call([prompts.prose(self.tokenizer, self.scaled(512))], 1))
            if name in PEERS:
                batch = _call(prompts.short_prompts(self.tokenizer, 4), new_tokens)
                yield Workload(name, "sampled", short | prompts.SAMPLING, decode_only=True)
                yield Workload(name, "batch of 4", batch, decode_only=True)
                yield Workload(name, "at position 1,000", self._turn(1000, 2, new_tokens), "send", decode_only=True)

    def batch(self) -> Iterator[Workload]:
        batch, workloads = prompts.static_batch(self.tokenizer, self.scaled(12))
        for title, limits in workloads.items():
            yield Workload("helpers", f"batch of 8, {title}", _call(batch, limits))

    def cache(self) -> Iterator[Workload]:
        yield Workload("helpers", "first token after a long history", self._turn(1500, 20, 1), "send")
        yield Workload("helpers", "step at position 512", self._turn(512, 2, self.scaled(8)), "send", decode_only=True)

    def queue(self) -> Iterator[Workload]:
        count = self.scaled(64)
        requests, limits = prompts.queue(self.tokenizer, count, lambda length: self.scaled(length // 6))
        yield Workload("fast", f"{count} requests", _call(requests, limits))
        sharing = prompts.with_shared_prefix(self.tokenizer, self.scaled(16), self.scaled(500))
        yield Workload("fast", "prompts that share a start", _call(sharing, 4))

    def draft(self) -> Iterator[Workload]:
        for name, length in {"fast": self.scaled(48), "helpers": self.scaled(16)}.items():
            for task, prompt in prompts.drafting_tasks(self.tokenizer, length).items():
                call = _call([prompt], length)
                yield Workload(name, f"{task}, lookup", call | {"draft": "lookup"}, ignore_eos=False)
                if self.draft_model:
                    yield Workload(name, f"{task}, draft model", call, ignore_eos=False, draft_model=self.draft_model)

    def startup(self) -> Iterator[Workload]:
        for name in self.contenders:
            yield Workload(name, "load and first token", {"prompts": prompts.short_prompts(self.tokenizer)}, "start")

    def _turn(self, history_length: int, message_length: int, new_tokens: int) -> dict[str, Any]:
        """Describe a chat's turn. The chat keeps its history cached, so no sample has to prefill it again."""
        history_length = self.scaled(prompts.fitted(history_length, self.context_length))
        history = prompts.chat_history(self.tokenizer, history_length)
        message = prompts.prose(self.tokenizer, message_length, start=50)
        return {"history": history, "text": message, "max_new_tokens": new_tokens}


def _call(batch: list[Any], max_new_tokens: int | list[int]) -> dict[str, Any]:
    return {"prompts": batch, "max_new_tokens": max_new_tokens}
