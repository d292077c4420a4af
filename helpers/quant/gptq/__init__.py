"""GPTQ checkpoints, read and written with torch alone. Weights here are [in, out], as the format stores them.

AWQ and compressed-tensors checkpoints are converted to GPTQ's layout as they are read.
"""
