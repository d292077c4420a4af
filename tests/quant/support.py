"""GPTQ checkpoints to read and to damage, misreads to plant, and adapters made by PEFT itself."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from helpers.quant.lora import import_peft

CHECKPOINTS = Path(__file__).parent / "checkpoints"
BASE = CHECKPOINTS / "base_fp16"
QUANTIZED = sorted(folder.name for folder in CHECKPOINTS.glob("w*"))
IDS = torch.arange(3, 43).view(2, 20)
WIDE = {"hidden_size": 64}  # bitsandbytes' blocks are 64 long.

MISREADS = {
    "masked": lambda layer: layer.zeros.bitwise_and_(0x0F),
    "less_one": lambda layer: layer.zeros.sub_(1),
    "g_idx": lambda layer: layer.g_idx.copy_(torch.arange(layer.in_features) // layer.group_size),
}


TINY_SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def tiny_architecture(model_type, **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY_SIZES | settings)).eval()


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids.to(model.device)).logits.float().cpu()


def error_from_expected(model, name):
    expected = load_file(CHECKPOINTS / name / "expected.safetensors")
    return (logits(model, expected["input_ids"]) - expected["logits"]).abs().max().item()


def copy_of(name, tmp_path):
    return Path(shutil.copytree(CHECKPOINTS / name, tmp_path / name))


@contextmanager
def editing(file):
    """Change a JSON or safetensors file in place."""
    if file.suffix == ".json":
        content = json.loads(file.read_text())
        yield content
        file.write_text(json.dumps(content))
    else:
        content = {name: tensor.clone() for name, tensor in load_file(file).items()}
        yield content
        save_file(content, file, metadata={"format": "pt"})


def save_adapter(model, folder, strength=0.05, **settings):
    """Put a seeded adapter that changes the answer on `model`, save it, and return the PEFT model."""
    peft = import_peft()
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    )
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(model, config)
    for name, weight in wrapped.named_parameters():
        if weight.requires_grad and "lora_A" not in name:
            weight.data += strength * torch.randn_like(weight)
    wrapped.save_pretrained(folder)
    return wrapped.eval()
