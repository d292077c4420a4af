"""Lesson 14: your engine."""

from helpers.course.checks.your_engine.cases import EXERCISES

__all__ = ["EXERCISES"]
