"""The `gpu` section: decoding and single kernels, on random weights, beside the limit that bandwidth sets."""
