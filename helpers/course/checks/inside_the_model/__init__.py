"""Lesson 03b: inside the model."""

from helpers.course.checks.inside_the_model.cases import EXERCISES

__all__ = ["EXERCISES"]
