"""Lesson 14's pictures."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import ipywidgets

from helpers.course import tiny
from helpers.course.engine import Request, reusable_prefix
from helpers.course.packed_decoder import packed_attention
from helpers.course.short_decoder import ShortDecoder
from helpers.course.widgets import plots
from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, join, legend, paragraph, slot, table

OPENING = [1, 2, 3]
TRAFFIC = {"A": ([4, 5], 7), "B": ([6], 2), "C": ([7, 8, 9], 3), "D": ([4, 5, 10], 4), "E": ([11], 2)}
"""Each toy request's own ids, which follow the opening that all share, and the length of its reply."""


@contextmanager
def counting(model: Any) -> Iterator[list[int]]:
    """Collect the number of tokens that each forward pass computes, padding included."""
    fed: list[int] = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].numel())):
        yield fed


def waste(requests: Sequence[Request], replies: Sequence[list[int]], computed: int) -> Markup:
    """Sort the tokens that a padded batch computed by whether they were needed."""
    prompts = [request.prompt for request in requests]
    repeated = sum(
        max(reusable_prefix(earlier, prompts[index]) for earlier in prompts[:index]) for index in range(1, len(prompts))
    )
    decoded = sum(min(len(reply), r.max_new_tokens - 1) for r, reply in zip(requests, replies, strict=True))
    counts = {
        "needed": sum(map(len, prompts)) - repeated + decoded,
        "a prefix computed again": repeated,
        "padding": len(prompts) * max(map(len, prompts)) - sum(map(len, prompts)),
    }
    counts["after a reply had ended"] = computed - sum(counts.values())
    return plots.bars(counts, "tokens computed", "The tokens that a padded batch computes, by whether they were needed")


def ladder(speeds: Mapping[str, float], rival: str) -> Markup:
    """A bar for each step, labelled with what it bought, against a line for the rival."""
    steps = {name: speed for name, speed in speeds.items() if name != rival}
    gains = ["", *(f"  (×{after / before:.1f})" for before, after in pairwise(steps.values()))]
    labels = [f"{speed:.0f}{gain}" for speed, gain in zip(steps.values(), gains, strict=True)]
    ax = plots.axes("speed (tokens a second)", "", height=1.3 + 0.4 * len(steps))
    backing = {"color": "white", "pad": 1}  # The rival's line may run behind a label.
    ax.bar_label(ax.barh(list(steps), list(steps.values())), labels, padding=4, bbox=backing)
    ax.axvline(speeds[rival], color="black", linestyle="--", zorder=1, label=f"{rival}: {speeds[rival]:.0f}")
    ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
    ax.margins(x=0.25)
    ax.invert_yaxis()
    return plots.image(ax, "Tokens a second. " + "; ".join(f"{name}: {speed:.0f}" for name, speed in speeds.items()))


def _trace(serve: Callable[..., Any], batch_size: int, keep: bool) -> list[Markup]:
    """Run `serve` on a tiny model, and draw what it packs into each pass."""
    requests = {name: Request(OPENING + own, limit) for name, (own, limit) in TRAFFIC.items()}
    packs: list[Markup] = []

    def watching(*arguments: Any) -> Any:
        owners = {id(request.cache[0]): name for name, request in requests.items() if request.cache}
        rows = [(owners[id(c)], c.keys.shape[2], count) for c, count in arguments[3] if id(c) in owners]
        if rows:  # Only in the first layer.
            packs.append(join(*(_piece(name, requests[name], held, count) for name, held, count in rows)))
        return packed_attention(*arguments)

    decoder = ShortDecoder(tiny.model(), watching)
    list(serve(decoder, list(requests.values()), deque(maxlen=8 * keep), batch_size, set()))
    return packs


def _piece(name: str, request: Request, held: int, count: int) -> Markup:
    if request.reply:
        return join(slot(name, "blue"), " ")
    return join(*[slot("~", "faint")] * held, *[slot(name.lower(), "orange")] * count, " ")


def engine_explorer(serve: Callable[..., Any]) -> ipywidgets.VBox:
    def render(batch_size: int, keep: bool) -> Markup:
        with counting(tiny.model()) as fed:
            packs = _trace(serve, batch_size, keep)
        return join(
            legend(orange="a: prefill of request A", blue="A: decode", faint="~: borrowed, and not in the pack"),
            paragraph(f"{len(packs)} passes, and {sum(fed)} tokens computed."),
            table(enumerate(packs, 1), ["pass", "the pack"]),
        )

    return explorer(
        render,
        batch_size=ipywidgets.IntSlider(3, min=1, max=len(TRAFFIC), description="batch size"),
        keep=ipywidgets.Checkbox(True, description="keep caches", indent=False),
    )
