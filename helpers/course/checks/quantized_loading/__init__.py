"""Lesson 06: quantized loading."""

from helpers.course.checks.quantized_loading.cases import EXERCISES

__all__ = ["EXERCISES"]
