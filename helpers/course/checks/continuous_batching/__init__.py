"""Lesson 12: continuous batching."""

from helpers.course.checks.continuous_batching.cases import EXERCISES

__all__ = ["EXERCISES"]
