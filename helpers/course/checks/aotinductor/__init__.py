"""Lesson 10: AOTInductor. These checks export, and never compile."""

from helpers.course.checks.aotinductor.cases import EXERCISES

__all__ = ["EXERCISES"]
