"""What lesson 14 builds on: a request, and the functions from earlier lessons that its exercises may call."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor

from helpers.course.short_decoder import LayerCache, cached_attention, crop_cache
from helpers.decoding.prefix import reusable_prefix
from helpers.text.stops import cut_at_stop, safe_to_show
from helpers.text.window import first_kept_turn

__all__ = [
    "Request",
    "cached_attention",
    "crop_cache",
    "cut_at_stop",
    "first_kept_turn",
    "greedy",
    "reusable_prefix",
    "safe_to_show",
]


def greedy(logits: Float[Tensor, " vocab"]) -> int:
    return int(logits.argmax())


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    choose: Callable[[Float[Tensor, " vocab"]], int] = field(default=greedy, repr=False)
    reply: list[int] = field(default_factory=list)
    cache: list[LayerCache] = field(default_factory=list, repr=False)
    cached_ids: list[int] = field(default_factory=list)
    """Every layer of `cache` starts with the keys and values of these ids."""

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.reply

    @property
    def unfed(self) -> list[int]:
        return self.tokens[len(self.cached_ids) :]
