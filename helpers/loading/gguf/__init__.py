"""Finding llama.cpp's GGUF files, and reading the config and the tokenizer in their headers."""
