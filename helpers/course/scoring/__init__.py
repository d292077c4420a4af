"""What lesson 17's demos need: a quiz, and a quick way to score all of its choices."""

from helpers.course.scoring.questions import Question, quiz
from helpers.course.scoring.together import choice_logprobs

__all__ = ["Question", "choice_logprobs", "quiz"]
