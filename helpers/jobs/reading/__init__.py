"""The input of a job. `input_file.py` chooses the format, and each other module reads one format as rows."""
