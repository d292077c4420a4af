"""Lesson 15: on the GPU. The traces, the graphs and the programs are all stand-ins that run on a CPU."""

from helpers.course.checks.on_the_gpu.cases import EXERCISES

__all__ = ["EXERCISES"]
