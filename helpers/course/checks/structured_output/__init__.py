"""Lesson 18: structured output and tools."""

from helpers.course.checks.structured_output.cases import EXERCISES

__all__ = ["EXERCISES"]
