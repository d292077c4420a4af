"""Two ways to run a model behind `decoding/backend.py`'s interface: transformers (`hf.py`), and our own (`fast/`)."""
