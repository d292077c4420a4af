"""Lesson 17: scoring and evaluation."""

from helpers.course.checks.scoring.cases import EXERCISES

__all__ = ["EXERCISES"]
