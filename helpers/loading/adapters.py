"""Finding an adapter's files. `quant/lora.py` puts the adapter on a model."""

from pathlib import Path

from safetensors import safe_open

from helpers.errors import UsageError
from helpers.loading.files import check_weight_files, refuse_lfs_pointers
from helpers.loading.hub import fetch_folder, find_file
from helpers.loading.names import Name, as_name

ADAPTER_FILES = ["adapter_*", "tokenizer*", "*.json", "*.jinja", "merges.txt"]


def is_adapter(name: str, revision: str | None = None) -> bool:
    """Trainers often save the base's config.json beside an adapter, so a folder is a model only if it has weights."""
    has_weights = any(any(Path(name).glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin"))
    return not has_weights and find_file(name, "adapter_config.json", revision) is not None


def find_adapter(name_or_path: Name, revision: str | None = None) -> Path:
    """The folder that holds an adapter's files."""
    name = as_name(name_or_path)
    if name.endswith(".gguf") and (Path(name).is_file() or name.count("/") > 1):
        raise UsageError(f"The adapter {name} is a GGUF file; pass the PEFT folder that it was converted from.")
    folder = fetch_folder(name, ADAPTER_FILES, revision)
    config = folder / "adapter_config.json"
    candidates = [folder / "adapter_model.safetensors", folder / "adapter_model.bin"]
    weights = next((file for file in candidates if file.is_file()), None)
    if weights is None or not config.is_file():
        raise UsageError(
            f"{name} lacks adapter_config.json or adapter_model.safetensors; pass what PEFT's save_pretrained wrote."
        )
    refuse_lfs_pointers(name, [config])
    check_weight_files(name, revision, [weights])
    return folder


def adapts_multimodal_model(folder: Path) -> bool:
    """Whether an adapter was trained on a whole multimodal model, whose text layers are under `language_model`."""
    file = folder / "adapter_model.safetensors"
    if not file.is_file():
        return False
    with safe_open(file, "pt") as opened:
        names = opened.keys()
    return any(".language_model." in name for name in names)
