"""The decode section's main comparison, for each model family at one size."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from helpers.bench import contenders
from helpers.bench.contenders import BASELINE
from helpers.bench.decoding import DECODE, agreement, trials_of
from helpers.bench.random_models import RANDOM_MODELS, SMOLLM2_SIZES, save_random_model
from helpers.bench.subject import Subject
from helpers.bench.timing import Figure, in_turn, progress

FAMILIES: dict[str, dict[str, Any]] = {
    "Llama": {"model_type": "llama"},
    "Qwen3": {"model_type": "qwen3"},
    "Gemma 3": {"model_type": "gemma3_text", "sliding_window": 512},
    "Phi-3": {"model_type": "phi3"},
    "SmolLM3": {"model_type": "smollm3"},
}
"""Llama is the control: its figures should match the decode section's for SmolLM2-135M."""


def measure(subject: Subject) -> Iterator[Figure]:
    """Use SmolLM2-135M's sizes, unless the subject is a random model with sizes of its own."""
    sizes = RANDOM_MODELS.get(subject.model, SMOLLM2_SIZES)
    for family, options in FAMILIES.items():
        progress(family)
        with TemporaryDirectory(dir=subject.work_dir) as folder:
            save_random_model(Path(folder), sizes, **options)
            figures = _compare(replace(subject, model=folder))
        yield from (replace(figure, quantity=f"{family}: {figure.quantity}") for figure in figures)


def _compare(subject: Subject) -> list[Figure]:
    runners = {name: contenders.start(name, subject) for name in (BASELINE, "fast")}
    figures = list(agreement(runners, subject))
    trials = {name: trials_of(name, runner, subject)[DECODE] for name, runner in runners.items()}
    for name, samples in in_turn(trials, subject.repeats).items():
        figures.append(Figure(name, DECODE, "tok/s", samples, BASELINE))
    return figures
