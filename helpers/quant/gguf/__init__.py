"""The weights in llama.cpp's GGUF files. `loading/gguf` reads their headers."""
