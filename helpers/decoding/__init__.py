"""From token ids to more token ids. Nothing here sees text or a tokenizer. Read `engine.py` first."""
