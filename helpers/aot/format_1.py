"""Package format 1, frozen. Users have packages in this format, so nothing here may follow a change in the backend.

Its step takes the weights in order of name, then one pool for each layer, then the tensors of `batch_inputs`. A pool
is [2, kv_heads, slots, head_dim] in blocks of 16 slots, and a step has at most 512 tokens.
"""

import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from helpers.backends.fast.batch import Batch
from helpers.backends.fast.config import ModelConfig
from helpers.errors import UsageError

VERSION = 1
SAMPLE_STRIDE = 97


def read_shape(shape: dict[str, Any]) -> ModelConfig:
    """Translate the manifest's `shape`. Format 1 holds only Llama, Mistral and Qwen2 models."""
    return ModelConfig(
        vocab_size=shape["vocab_size"],
        dim=shape["dim"],
        mlp_dim=shape["mlp_dim"],
        num_heads=shape["heads"],
        num_kv_heads=shape["kv_heads"],
        head_dim=shape["head_dim"],
        norm_eps=shape["eps"],
        attention_scale=shape["head_dim"] ** -0.5,
        windows=list(shape["windows"]),
        ropes=["default"] * len(shape["windows"]),
        rope_scales={"default": shape["rope_scale"]},
    )


def batch_inputs(batch: Batch) -> list[Tensor]:
    return [
        batch.tokens,
        batch.positions,
        batch.slots,
        batch.sequences,
        batch.columns,
        batch.grid,
        batch.tables,
        batch.logits_indices,
    ]


# Format 1 has no checksums. These two checks find the damage that can be found without them.


def check_step(path: Path) -> None:
    """The step is a zip archive, which has a CRC for each member. torch itself refuses a file that is no archive."""
    if not zipfile.is_zipfile(path):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            is_whole = archive.testzip() is None
    except zipfile.BadZipFile:
        is_whole = False
    if not is_whole:
        raise UsageError(f"{path} is damaged; copy the package again.")


def check_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    """A copy that was cut short can have the right size, with zeros in place of its missing part."""
    for name, weight in weights.items():
        if name.endswith((".weight", "embedding")) and not weight.flatten()[::SAMPLE_STRIDE].any():
            message = f"The matrix {name} in {path} seems to hold only zeros; if it shouldn't, copy the package again."
            warnings.warn(message, stacklevel=2)
            return
