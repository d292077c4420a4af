"""Two ways to run a model behind `decoding/backend.py`'s interface: transformers (`hf/`), and our own (`fast/`)."""
