"""Have AutoAWQ and llm-compressor quantize tiny models, and store the logits that their own readers give.

Run this file with the names of the folders to make, in an environment that has the versions in README.md.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).parent
VOCAB_SIZE = 64
CALIBRATION = torch.randint(VOCAB_SIZE, (8, 64), generator=torch.Generator().manual_seed(1))
PROBE = torch.randint(VOCAB_SIZE, (2, 12), generator=torch.Generator().manual_seed(2))


def save_base(folder, model_type, dtype, **settings):
    """A random model whose norms and biases matter, with a few outlier channels for AWQ to scale."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = AutoConfig.for_model(model_type, vocab_size=VOCAB_SIZE, initializer_range=0.1, **sizes, **settings)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(0, 0.3)
        elif "norm" in name:
            weight.data.uniform_(0.3, 1.2)
            weight.data[::16] *= 4
    model.to(dtype).save_pretrained(folder)
    vocab = {f"t{index}": index for index in range(VOCAB_SIZE)}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(vocab, "t0")), pad_token="t0")
    tokenizer.save_pretrained(folder)
    return tokenizer


def copying_to_the_cpu():
    """AutoAWQ backs weights up with `.cpu()` before it tries scales on them. With no GPU, that call makes no copy."""
    return mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone)


def make_awq(base, out):
    from awq import AutoAWQForCausalLM

    tokenizer = save_base(base, "llama", torch.float16, num_key_value_heads=4, attention_bias=True)
    model = AutoAWQForCausalLM.from_pretrained(base, device_map="cpu")
    with copying_to_the_cpu():
        model.quantize(tokenizer, {"q_group_size": 32}, calib_data=CALIBRATION.tolist(), max_calib_seq_len=64)
    model.save_quantized(str(out))
    (HERE / "awq_base").mkdir(exist_ok=True)
    for filename in ("config.json", "model.safetensors"):
        shutil.copy(base / filename, HERE / "awq_base")
    return read_awq(base, out, group_size=32)


def read_awq(base, out, group_size):
    """AutoAWQ's loader needs a GPU or IPEX, so call the function with which its layers dequantize their weights."""
    from awq.utils.packing_utils import dequantize_gemm

    tensors = load_file(out / "model.safetensors")
    for layer in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        qweight, qzeros, scales = (tensors.pop(f"{layer}.{part}") for part in ("qweight", "qzeros", "scales"))
        tensors[f"{layer}.weight"] = dequantize_gemm(qweight, qzeros, scales.float(), 4, group_size).T
    model = AutoModelForCausalLM.from_pretrained(base, torch_dtype=torch.float32)
    model.load_state_dict(model.state_dict() | tensors)
    return model


def group(targets, bits, size, symmetric, **settings):
    strategy = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric} | strategy | settings
    return {"targets": targets, "weights": weights}


def compress(base, out, tokenizer, recipe, **saving):
    from datasets import Dataset
    from llmcompressor import oneshot

    model = AutoModelForCausalLM.from_pretrained(base, torch_dtype="auto")
    rows = Dataset.from_dict({"input_ids": CALIBRATION, "attention_mask": torch.ones_like(CALIBRATION)})
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=rows, num_calibration_samples=len(rows))
    model.save_pretrained(out, save_compressed=True, **saving)
    return AutoModelForCausalLM.from_pretrained(out, torch_dtype=torch.float32)


def make_compressed_act_order(base, out):
    """Newer releases of llm-compressor no longer write weight_g_idx."""
    from llmcompressor.modifiers.quantization import GPTQModifier

    tokenizer = save_base(base, "llama", torch.float16, num_key_value_heads=2)
    groups = {"group_0": group(["Linear"], 4, 32, symmetric=True, actorder="group")}
    return compress(base, out, tokenizer, GPTQModifier(config_groups=groups, ignore=["lm_head"]))


def make_compressed_mixed(base, out):
    from llmcompressor.modifiers.quantization import QuantizationModifier

    tokenizer = save_base(base, "qwen2", torch.bfloat16, num_key_value_heads=2, tie_word_embeddings=True)
    groups = {
        "group_0": group(["re:.*[qkv]_proj"], 4, 32, symmetric=False),
        "group_1": group(["re:.*o_proj"], 8, None, symmetric=True),
        "group_2": group(["re:.*(gate|up)_proj"], 4, 32, symmetric=True),
        "group_3": group(["model.layers.0.mlp.down_proj"], 8, 64, symmetric=False),
        "group_4": group(["model.layers.1.mlp.down_proj"], 4, None, symmetric=False),
    }
    recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head", "model.layers.1.self_attn.o_proj"])
    return compress(base, out, tokenizer, recipe, max_shard_size="40KB")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        out = HERE / name
        shutil.rmtree(out, ignore_errors=True)
        with tempfile.TemporaryDirectory() as base:
            reader = globals()[f"make_{name}"](Path(base), out)
        for file in out.iterdir():
            if not file.name.startswith(("config.json", "model")):
                file.unlink()
        with torch.no_grad():
            logits = reader.eval()(input_ids=PROBE).logits
        save_file({"input_ids": PROBE, "logits": logits.float()}, out / "expected.safetensors")
