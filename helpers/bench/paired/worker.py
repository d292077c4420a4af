"""A script that times calls of one checkout's `helpers`. It reads requests and writes answers as lines of JSON.

The same script runs on both checkouts, so it uses only what every release has, and imports nothing of `bench`.
"""

import json
import os
import sys
from functools import cache
from importlib import import_module
from time import perf_counter
from typing import Any

TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
"""Unlike "user-bot", this template has no stop string, so a reply always runs to its limit."""


class Server:
    def __init__(self, helpers: Any) -> None:
        self._load, self._export = helpers.load, helpers.export
        self._model = cache(self._new_model)
        self._chats: dict[str, Any] = {}

    def export(self, **options: Any) -> None:
        self._export(**options)

    def start(self, model: dict[str, Any], prompts: list[str]) -> tuple[float, list[list[int]]]:
        """Time loading a model and making one token."""
        start = perf_counter()
        completions = self._new_model(**model).generate(prompts, 1)
        return perf_counter() - start, [completion.token_ids for completion in completions]

    def generate(self, model: dict[str, Any], draft: Any = None, **options: Any) -> tuple[float, list[list[int]]]:
        lm = self._cold_model(model)
        if isinstance(draft, dict):
            draft = self._cold_model(draft)
        start = perf_counter()
        completions = lm.generate(seed=0, draft=draft, **options)
        return perf_counter() - start, [completion.token_ids for completion in completions]

    def send(self, model: dict[str, Any], history: list[Any], **options: Any) -> tuple[float, list[list[int]]]:
        """Time one turn of a chat whose history is in its cache, and whose new message is not."""
        key = json.dumps([model, history])
        if key not in self._chats:
            self._chats[key] = self._model(**model).chat(template=TEMPLATE)
        chat = self._chats[key]
        chat.messages[:] = history
        chat.send("Hi", 1)  # This turn replaces the last timed turn in the cache.
        chat.messages[:] = history
        self._cold_model(model)
        start = perf_counter()
        completion = chat.send(**options)
        return perf_counter() - start, [completion.token_ids]

    def _cold_model(self, model: dict[str, Any]) -> Any:
        """Return a loaded model, with no prefix left from an earlier call."""
        lm = self._model(**model)
        if hasattr(lm.backend, "forget_prefixes"):  # Older releases keep no prefixes.
            lm.backend.forget_prefixes()
        return lm

    def _new_model(self, ignore_eos: bool, **options: Any) -> Any:
        lm = self._load(**options)
        if ignore_eos:
            lm.backend.end_ids = frozenset()
            lm.tokenizer.eos_token = None
            lm.tokenizer.chat_template = None
        return lm


def main(checkout: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library or a compiler prints must not be read as an answer.
    sys.path.insert(0, checkout)
    helpers = import_module("helpers")
    server = Server(helpers)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            answer = {"result": getattr(server, method)(**arguments)}
        except helpers.UsageError as error:
            answer = {"refusal": str(error)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
