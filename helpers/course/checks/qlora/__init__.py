"""Lesson 07: QLoRA adapters."""

from helpers.course.checks.qlora.cases import EXERCISES

__all__ = ["EXERCISES"]
