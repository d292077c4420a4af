"""A folder for each lesson, named as the lesson without its number. Each exports its EXERCISES.

In a folder, `reference` has the right answers, `mistakes` the wrong ones, and `cases` the exercises. `props` has what
the last two both use. A lesson may also be a single module that lists its EXERCISES.
"""
