"""A file of prompts in, a file of answers out, on one process or under torchrun.

Only process 0 touches the files. It gives a chunk of rows to each process that asks for work, itself included, and
stores each answer as it comes back. Read `job.py` first.
"""
