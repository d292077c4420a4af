"""From rows to answers, on one process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from helpers.completion import Reply
from helpers.errors import UsageError
from helpers.jobs.rows import Answer, Row, answered, failed
from helpers.options import Options
from helpers.text_engine import TextEngine

Record = Callable[[Answer], None]
TOO_BIG = "the row ran out of GPU memory even alone; shorten it, lower --max-new-tokens, or quantize the model."


@dataclass
class Answerer:
    options: Options
    max_new_tokens: int
    seed: int | None
    batch_size: int

    def answer(self, chunks: Iterator[list[Row]], record: Record) -> None:
        """Record one answer for each row, as it finishes. The next chunk is taken only when the batch has room."""
        engine = TextEngine(self.options.backend, self.options.template.tokenizer, self.batch_size)
        rows: dict[Reply, Row] = {}
        while True:
            while engine.num_requests < self.batch_size and (chunk := next(chunks, None)) is not None:
                started = self._start(chunk, record)
                rows |= started
                # Longest first, so that neighbours need little padding.
                for reply in sorted(started, key=lambda reply: -len(reply.request.prompt)):
                    engine.enqueue(reply)
            if not engine.has_work:
                return
            for update in engine.step():
                if update.request.finish_reason:
                    record(_answer(rows.pop(update.request), update.request))

    def _start(self, chunk: list[Row], record: Record) -> dict[Reply, Row]:
        started = {}
        for row in chunk:
            try:
                started[self._reply_to(row)] = row
            except (ValueError, TypeError) as error:  # A UsageError, or a template that can't render this row.
                record(failed(row, str(error)))
        return started

    def _reply_to(self, row: Row) -> Reply:
        return self.options.start(row.prompt(), self.max_new_tokens, self.seed, lambda _: row.copies_before)


def _answer(row: Row, reply: Reply) -> Answer:
    """Any other error is raised, and stops the job: it would probably strike every row, and a rerun may succeed."""
    if isinstance(reply.error, torch.OutOfMemoryError):
        return failed(row, TOO_BIG)
    if isinstance(reply.error, UsageError):
        return failed(row, str(reply.error))
    completion = reply.completion()
    return answered(row, completion.text, completion.finish_reason)
