"""The GGUF files that llama.cpp wrote, and changed copies of them."""

from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

FILES = Path(__file__).with_name("gguf_files")
MODELS, VOCABULARIES = FILES / "models", FILES / "vocabularies"
LOGITS = load_file(FILES / "logits.safetensors")


def last_logits(lm):
    return lm.backend.forward(lm.backend.new_cache(), {0: LOGITS["input_ids"].tolist()}, 4)[0]


def assert_logits(lm, key, atol=1e-4):
    torch.testing.assert_close(last_logits(lm), LOGITS[key], atol=atol, rtol=0)


def rewrite(source, out, metadata=None, tensors=None, **options):
    """Copy a file with the gguf package. `metadata` and `tensors` replace values, and None removes one."""
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= metadata or {}
    writer = gguf.GGUFWriter(out, values.pop("general.architecture"), **options)
    for key, value in values.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in (tensors or {}):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, array in (tensors or {}).items():
        if array is not None:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out
