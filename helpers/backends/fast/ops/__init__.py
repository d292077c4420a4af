"""The model's operations: their definition in torch, and faster versions in C++ and Triton."""
