"""From rows to answers, on one process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from helpers.completion import Reply
from helpers.errors import UsageError
from helpers.jobs.output import Output
from helpers.jobs.rows import Answer, Row
from helpers.jobs.tasks import TaskReader

Record = Callable[[Answer], None]
TOO_BIG = "the row ran out of GPU memory even alone; shorten it, lower --max-new-tokens, or quantize the model."


@dataclass
class Answerer:
    tasks: TaskReader
    output: Output
    batch_size: int

    def answer(self, chunks: Iterator[list[Row]], record: Record) -> None:
        """Record one answer for each row, as it finishes. The next chunk is taken only when the batch has room."""
        engine = self.tasks.lm.engine(self.batch_size)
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
                    record(self._finish(rows.pop(update.request), update.request))

    def _start(self, chunk: list[Row], record: Record) -> dict[Reply, Row]:
        """Return the replies to generate. A row that is bad, or is only scored, gets its answer at once."""
        started = {}
        for row in chunk:
            try:
                task = self.tasks.read(row)
                if task.continuations is None:
                    started[self.tasks.start(task, row.copies_before)] = row
                    continue
                answer = self.output.scored(row, self.tasks.score(task))
            except (ValueError, TypeError) as error:  # A UsageError, or a template that can't render this row.
                answer = self.output.failed(row, str(error))
            except torch.OutOfMemoryError:
                answer = self.output.failed(row, TOO_BIG)
            record(answer)
        return started

    def _finish(self, row: Row, reply: Reply) -> Answer:
        """Any other error is raised, and stops the job: it would probably strike every row, and a rerun may succeed."""
        if isinstance(reply.error, torch.OutOfMemoryError):
            return self.output.failed(row, TOO_BIG)
        if isinstance(reply.error, UsageError):
            return self.output.failed(row, str(reply.error))
        return self.output.answered(row, reply)
