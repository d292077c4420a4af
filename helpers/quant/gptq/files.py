"""Finding a GPTQ checkpoint's tensors, and giving them the names that the model has for them."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from helpers.errors import UsageError
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.failures import explaining_failures
from helpers.loading.files import check_weight_files, find_weight_files
from helpers.loading.hub import fetch_folder

PARTS = ("qweight", "qzeros", "scales", "g_idx")
"""The tensors that stand in for a quantized layer's weight."""


def read_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    files = _weight_files(checkpoint.name, checkpoint.revision)
    with explaining_failures(checkpoint.name, checkpoint.revision):
        return {name: tensor for file in files for name, tensor in load_file(file).items()}


def rename_tensors(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Rename tensors as `from_pretrained` does. For example, GPT-NeoX's files call its lm_head embed_out."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    slots = model.state_dict()

    def rename(name: str) -> str:
        new_name, conversion = rename_source_key(name, renamings, converters, model.base_model_prefix, slots)
        if new_name not in slots:
            return name if name in slots else new_name
        if conversion is not None:
            raise UsageError(
                f"transformers splits, fuses or reorders {name} as it loads, which the GPTQ reader can't do; "
                "load the unquantized model with quant='nf4'."
            )
        return str(new_name)

    renamed = {}
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if part in (*PARTS, "bias"):  # The model may have no such tensor, so follow the layer's weight.
            new_layer = rename(f"{layer}.weight").removesuffix(".weight")
            renamed[f"{new_layer}.{part}"] = tensor
        else:
            renamed[rename(name)] = tensor
    return renamed


def _weight_files(name: str, revision: str | None) -> list[Path]:
    """Older quantizers name the file after their settings, as in gptq_model-4bit-128g.safetensors."""
    folder = fetch_folder(name, ["*.json", "*.safetensors"], revision)
    indexes = sorted(index.name for index in folder.glob("*.safetensors.index.json"))
    if filenames := indexes or [file.name for file in folder.glob("model.safetensors")]:
        return find_weight_files(name, revision, filenames)
    candidates = sorted(folder.glob("*.safetensors"))
    check_weight_files(name, revision, candidates)
    files = [file for file in candidates if _holds_gptq(file)]
    if len(files) != 1:
        raise UsageError(
            f"{name} has no index, and {len(files)} safetensors files of GPTQ weights; put them in model.safetensors."
        )
    return files


def _holds_gptq(file: Path) -> bool:
    with safe_open(file, "pt") as opened:
        names = opened.keys()
    return any(name.endswith(".qweight") for name in names)
