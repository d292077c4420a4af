"""Lesson 09: the speed limit. Time is a fake clock's, and tracing uses no compiler."""

from helpers.course.checks.speed_limit.cases import EXERCISES

__all__ = ["EXERCISES"]
