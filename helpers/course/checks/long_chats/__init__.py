"""Lesson 05: long chats."""

from helpers.course.checks.long_chats.cases import EXERCISES

__all__ = ["EXERCISES"]
