"""Every GPU test and the GPU benchmark, in one command that goes on past any failure and writes one report."""
