"""Lesson 13: speculative decoding."""

from helpers.course.checks.speculative_decoding.cases import EXERCISES

__all__ = ["EXERCISES"]
