"""What the person who runs the server decides. No request can change any of it."""

from dataclasses import dataclass
from typing import Any

from helpers.decoding.engine import DEFAULT_BATCH_SIZE, DEFAULT_TOKEN_BUDGET
from helpers.decoding.settings import Sampling
from helpers.errors import UsageError, require_count


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str = "decodelab"
    """What clients call the model."""
    api_key: str | None = None
    batch_size: int = DEFAULT_BATCH_SIZE
    token_budget: int = DEFAULT_TOKEN_BUDGET
    max_queue: int = 256
    """How many replies the server takes on beyond one full batch."""
    temperature: float = 1.0
    """For a request that gives none. The default is OpenAI's."""
    template: str | None = None
    template_args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size)
        require_count("token_budget", self.token_budget)
        require_count("max_queue", self.max_queue, minimum=0)
        Sampling(self.temperature)
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise UsageError(
                "The API key is empty, or has a character that a header can't carry; "
                "use ASCII letters, digits and punctuation."
            )

    @property
    def capacity(self) -> int:
        """The most replies that can be running or waiting."""
        return self.batch_size + self.max_queue
