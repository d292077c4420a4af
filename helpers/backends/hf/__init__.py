"""Any causal language model from transformers. `_run_pass` in `backend.py` is lesson 02's padded batch."""
