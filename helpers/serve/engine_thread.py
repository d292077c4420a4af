"""The one thread that touches the engine. Other threads leave it commands, which it runs between two steps."""

from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple

from helpers.completion import Piece, Reply
from helpers.text_engine import TextEngine


class Event(NamedTuple):
    """What one step did for one reply. An event is a snapshot, because later steps change the reply."""

    reply: Reply
    piece: Piece
    num_tokens: int = 0
    finish_reason: str | None = None
    error: Exception | None = None


class EngineThread(Thread):
    def __init__(self, engine: TextEngine, publish: Callable[[list[Event]], object]) -> None:
        """`publish` gets each step's events. It must return at once, whatever the clients are doing."""
        super().__init__(name="engine", daemon=True)
        self._engine, self._publish = engine, publish
        self._commands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._replies: set[Reply] = set()
        self.load = engine.load()

    def add(self, replies: Sequence[Reply]) -> None:
        self._commands.put(partial(self._add, replies))

    def abort(self, replies: Sequence[Reply]) -> None:
        self._commands.put(partial(self._abort, replies))

    def stop(self) -> None:
        """Wait for the running step, and free whatever is left."""
        self._commands.put(None)
        self.join()

    def run(self) -> None:
        while self._run_commands():
            self._publish(self._step())
        self._abort(list(self._replies))

    def _run_commands(self) -> bool:
        """Run every command, and sleep until the engine has work. Return False when it is time to stop."""
        while not (self._engine.has_work and self._commands.empty()):
            command = self._commands.get()
            if command is None:
                return False
            command()
            self.load = self._engine.load()
        return True

    def _step(self) -> list[Event]:
        try:
            updates = self._engine.step()
        except Exception as error:  # The engine itself has failed, so end every reply, or its client would wait.
            events = [Event(reply, Piece(), finish_reason="error", error=error) for reply in self._replies]
            self._abort(list(self._replies))
        else:
            events = [Event(reply, piece, len(ids), reply.finish_reason, reply.error) for reply, piece, ids in updates]
            self._replies -= {event.reply for event in events if event.finish_reason}
        self.load = self._engine.load()
        return events

    def _add(self, replies: Sequence[Reply]) -> None:
        self._replies.update(replies)
        for reply in replies:
            self._engine.enqueue(reply)

    def _abort(self, replies: Sequence[Reply]) -> None:
        self._replies.difference_update(replies)
        for reply in replies:
            self._engine.abort(reply)
