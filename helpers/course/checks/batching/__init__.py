"""Lesson 02: batching with padding."""

from helpers.course.checks.batching.cases import EXERCISES

__all__ = ["EXERCISES"]
