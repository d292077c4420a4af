"""Lesson 16: kernels for decoding."""

from helpers.course.checks.decoding_kernels.cases import EXERCISES

__all__ = ["EXERCISES"]
