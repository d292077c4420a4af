"""Lesson 01: the generation loop."""

from helpers.course.checks.generation_loop.cases import EXERCISES

__all__ = ["EXERCISES"]
