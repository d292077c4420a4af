"""A pytest plugin for Macs. `load` would choose MPS and fp16 there, and the tests compare with fp32 on the CPU."""

import torch

torch.backends.mps.is_available = lambda: False
