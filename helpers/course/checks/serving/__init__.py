"""Lesson 19: serving under load."""

from helpers.course.checks.serving.cases import EXERCISES

__all__ = ["EXERCISES"]
