"""Lesson 03: chat templates."""

from helpers.course.checks.chat_templates.cases import EXERCISES

__all__ = ["EXERCISES"]
