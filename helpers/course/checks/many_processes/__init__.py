"""Lesson 11: many processes."""

from helpers.course.checks.many_processes.cases import EXERCISES

__all__ = ["EXERCISES"]
