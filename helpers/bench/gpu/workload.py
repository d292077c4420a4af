"""The sizes that the GPU section runs at."""

from dataclasses import dataclass
from typing import Self

import torch

from helpers.bench.random_models import RANDOM_MODELS, Sizes
from helpers.errors import UsageError
from helpers.loading.devices import dtype_name, pick_dtype

MODELS = ("random:llama-3.1-8b", "random:llama-3.2-1b")
"""The largest comes first."""
MAX_REPEATS = 50
"""The rows grow while they are timed. More samples would take them too far from `context`."""
HEADROOM = 1.2
"""The factor on the weights and the KV cache that leaves room for activations, CUDA graphs and the driver."""


@dataclass(frozen=True)
class Workload:
    model: str
    sizes: Sizes
    device: torch.device
    dtype: torch.dtype
    context: int = 2000
    """How many tokens each row holds, halfway through the timed steps."""
    many_rows: int = 64
    steps: int = 16
    """The steps in one sample. Each row takes one new block of the KV cache in 16 steps."""
    repeats: int = 5

    @classmethod
    def fitting(cls, device: torch.device) -> Self:
        """Choose the largest model that the GPU's memory holds."""
        if device.type != "cuda":
            raise UsageError(f"The gpu section needs a CUDA GPU, and the device is {device}; choose another section.")
        memory = torch.cuda.get_device_properties(device).total_memory
        for model in MODELS:
            workload = cls(model, RANDOM_MODELS[model], device, pick_dtype(None, device))
            if workload.peak_bytes() <= memory:
                return workload
        raise UsageError(
            f"The gpu section needs {workload.peak_bytes() / 1e9:.1f} GB of GPU memory, and {device} has "
            f"{memory / 1e9:.1f} GB; use --only decode with a small model."
        )

    @property
    def timed_steps(self) -> int:
        return self.repeats * self.steps

    @property
    def prompt_length(self) -> int:
        """One sample's worth of steps warms up before the timed steps."""
        return self.context - self.timed_steps // 2 - self.steps

    @property
    def head_dim(self) -> int:
        return self.sizes.hidden_size // self.sizes.num_attention_heads

    def cache_bytes(self, rows: int) -> int:
        """The keys and values that one step has to read."""
        per_layer = 2 * self.sizes.num_key_value_heads * self.head_dim * self.dtype.itemsize
        return rows * self.context * self.sizes.num_hidden_layers * per_layer

    def peak_bytes(self) -> float:
        """While a model loads, its weights exist twice. The KV cache then takes the place of the first copy."""
        sizes = self.sizes
        attention = 2 * (sizes.num_attention_heads + sizes.num_key_value_heads) * self.head_dim
        vectors = sizes.num_hidden_layers * (attention + 3 * sizes.intermediate_size) + 2 * sizes.vocab_size
        weights = vectors * sizes.hidden_size * self.dtype.itemsize
        return HEADROOM * (weights + max(weights, self.cache_bytes(self.many_rows)))

    def title(self, rows: int) -> str:
        return f"{rows} {'row' if rows == 1 else 'rows'} at {self.context:,} tokens"

    def describe(self) -> str:
        text = f"{self.model} in {dtype_name(self.dtype)}"
        if self.model in MODELS[1:]:
            text += f", because {MODELS[0]} does not fit this GPU's memory"
        return text
