"""Lesson 17's multiple-choice questions."""

import random
import tomllib
from importlib.resources import files
from typing import NamedTuple

NUM_CHOICES = 4


class Question(NamedTuple):
    prompt: str
    """It ends with a space, and no choice starts with one."""
    choices: list[str]
    right: int
    """The index of the right choice."""


def quiz() -> list[Question]:
    """A question for each model-written fact, always in the same shuffled order.

    The wrong choices are the answers to other questions on the same topic.
    """
    topics = tomllib.loads((files(__package__) / "facts.toml").read_text(encoding="utf-8"))
    rng, questions = random.Random(0), []
    for template, facts in topics.items():
        for subject, answer in facts.items():
            choices = rng.sample([other for other in facts.values() if other != answer], NUM_CHOICES - 1)
            right = rng.randrange(NUM_CHOICES)
            choices.insert(right, answer)
            questions.append(Question(template.format(subject) + " ", choices, right))
    rng.shuffle(questions)
    return questions
