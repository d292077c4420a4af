"""Lesson 08: GPTQ gibberish."""

from helpers.course.checks.gptq.cases import EXERCISES

__all__ = ["EXERCISES"]
