"""Lesson 17's pictures."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets
import numpy as np

from helpers.course.widgets import plots
from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, bar, chip, join, paragraph, table

Interval = tuple[float, float]

BETTER_ACCURACY = 0.75
QUIZ_SIZES = (10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
DISAGREEMENT = 0.1  # The share of questions on which the gate explorer's two models differ.
MARGIN = 0.02
NUM_QUIZZES = 20
COLOURS = {"pass": "#059669", "can't tell": "#d97706", "fail": "#ef4444"}


def surprises(tokenizer: Any, ids: Sequence[int], logprobs: Sequence[float]) -> Markup:
    """A text's tokens, with the logprob and the probability of each but the first."""
    lowest = min(logprobs)
    rows = [
        [chip(tokenizer.decode(token)), bar(logprob / lowest, f"{logprob:.2f}", label_room=6), f"{np.exp(logprob):.5f}"]
        for token, logprob in zip(ids[1:], logprobs, strict=True)
    ]
    return table(
        [[chip(tokenizer.decode(ids[0]), "faint"), "no score", ""], *rows], ["token", "logprob", "probability"]
    )


def chance_of_no_loss(gained: float, lost: float, questions: int) -> float:
    """The exact probability that a model gains at least as many questions as it loses, given each question's odds."""
    one_question = np.fft.rfft([lost, 1 - lost - gained, gained], 2 * questions + 2)
    totals = np.fft.irfft(one_question**questions)  # Entry i is the probability of a total change of i - questions.
    return float(totals[questions:].sum())


def winner_explorer() -> ipywidgets.VBox:
    """How often the worse of two models scores at least as well as the better, against the size of the quiz."""

    def render(gap: int, lucky: int) -> Markup:
        worse_accuracy = BETTER_ACCURACY - gap / 100
        designs = {
            "different questions": (worse_accuracy * (1 - BETTER_ACCURACY), BETTER_ACCURACY * (1 - worse_accuracy)),
            "the same questions (paired)": (lucky / 100, (lucky + gap) / 100),
        }
        ax = plots.axes("questions in the quiz", "worse model wins or ties (%)")
        for (name, odds), style in zip(designs.items(), ("s--", "o-"), strict=True):
            ax.plot(QUIZ_SIZES, [100 * chance_of_no_loss(*odds, size) for size in QUIZ_SIZES], style, label=name)
        ax.axhline(5, color="grey", linestyle=":", label="1 quiz in 20")
        ax.set(xscale="log", ylim=(0, 100))
        ax.set_xticks(QUIZ_SIZES, [f"{size:,}" for size in QUIZ_SIZES])
        ax.minorticks_off()
        ax.legend(frameon=False, loc="upper right")
        return plots.image(ax, "How often the worse model wins or ties, against the number of questions")

    return explorer(
        render,
        gap=ipywidgets.IntSlider(2, min=1, max=10, description="true gap (points)", continuous_update=False),
        lucky=ipywidgets.IntSlider(2, min=0, max=15, description="only worse is right (%)", continuous_update=False),
    )


def verdicts(results: Mapping[str, tuple[Interval, str]], margin: float, xlabel: str, scale: float = 1) -> Markup:
    """Each interval with its verdict, beside the gate's line. `scale` is 100 for points of accuracy."""
    ax = plots.axes(xlabel, "", height=1.3 + len(results) * (0.4 if len(results) < 10 else 0.17))
    for row, ((low, high), verdict) in enumerate(results.values()):
        middle, reach = scale * (low + high) / 2, scale * (high - low) / 2
        ax.errorbar(middle, row, xerr=reach, fmt="o", markersize=4, capsize=3, color=COLOURS[verdict])
    ax.axvline(0, color="lightgrey", zorder=0, label="no change")
    ax.axvline(-scale * margin, color="black", linestyle="--", linewidth=1, label="the gate's line")
    ax.set_yticks(range(len(results)), [f"{name}: {verdict}" for name, (_, verdict) in results.items()])
    ax.set_ylim(len(results) - 0.5, -0.5)
    ax.figure.legend(frameon=False, loc="outside upper right", ncols=2)
    return plots.image(ax, "Intervals of the change, each with its verdict, beside the gate's line")


def simulated_marks(change: float, questions: int, rng: random.Random) -> tuple[list[float], list[float]]:
    """An old and a new model's marks, where the new model's true accuracy is higher by `change`."""
    gained, lost = (DISAGREEMENT + change) / 2, (DISAGREEMENT - change) / 2
    weights = {(0.0, 1.0): gained, (1.0, 0.0): lost, (1.0, 1.0): BETTER_ACCURACY - lost}
    weights[0.0, 0.0] = 1 - sum(weights.values())
    marks = rng.choices(list(weights), list(weights.values()), k=questions)
    return [old for old, _ in marks], [new for _, new in marks]


def gate_explorer(paired_interval: Callable[..., Interval], gate: Callable[..., str]) -> ipywidgets.VBox:
    """The gate's verdicts on many simulated quizzes, for two models whose true difference is known."""

    def render(change: int, questions: int) -> Markup:
        rng, results = random.Random(0), {}
        for number in range(1, NUM_QUIZZES + 1):
            old, new = simulated_marks(change / 100, questions, rng)
            results[f"quiz {number}"] = paired_interval(old, new), gate(old, new, MARGIN)
        counts = Counter(verdict for _, verdict in results.values())
        summary = paragraph(", ".join(f"{verdict}: {counts[verdict]}" for verdict in COLOURS))
        return join(summary, verdicts(results, MARGIN, "change in accuracy (points)", scale=100))

    return explorer(
        render,
        change=ipywidgets.IntSlider(-5, min=-8, max=2, description="true change (points)", continuous_update=False),
        questions=ipywidgets.Dropdown(options=QUIZ_SIZES, value=200, description="questions"),
    )
