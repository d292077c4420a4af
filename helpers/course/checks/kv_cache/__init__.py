"""Lesson 04: the KV cache."""

from helpers.course.checks.kv_cache.cases import EXERCISES

__all__ = ["EXERCISES"]
