"""A Llama model as a GGUF file for llama.cpp to run."""

import json
from pathlib import Path
from typing import Any

import torch

from helpers.loading.checkpoint import Checkpoint
from helpers.loading.gguf.vocabularies import CONTROL, NORMAL

GGUF_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
ROPE_TYPES = ("default", "linear", "llama3")
"""The kinds of RoPE that only divide each frequency by a constant."""


def why_not_convertible(checkpoint: Checkpoint) -> str | None:
    """Name any setting that `write_gguf` would lose. Without that setting, llama.cpp would run a different model."""
    config = checkpoint.config
    if config.model_type != "llama":
        return "compared only for Llama models"
    if checkpoint.quantized or checkpoint.adapter:
        return "compared only for an unquantized model with no adapter"
    if config.hidden_act != "silu":
        return f"not compared for the activation {config.hidden_act}"
    if config.rope_parameters["rope_type"] not in ROPE_TYPES:
        return f"not compared for {config.rope_parameters['rope_type']} RoPE scaling"
    return None


def write_gguf(model: Any, path: Path, tokenizer: Any = None) -> None:
    """Write a Llama model with every matrix in F16, and with the tokenizer's vocabulary if that is BPE."""
    import gguf

    config, body = model.config, model.model
    writer = gguf.GGUFWriter(path, "llama")
    if tokenizer and merges_of(tokenizer):
        _add_vocabulary(writer, tokenizer, config.vocab_size)
    else:
        writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))

    tensors = {"token_embd.weight": body.embed_tokens.weight, "output_norm.weight": body.norm.weight}
    if not config.tie_word_embeddings:
        tensors["output.weight"] = model.lm_head.weight
    if config.rope_parameters["rope_type"] != "default":
        tensors["rope_freqs.weight"] = _rope_divisors(model)
    for index, layer in enumerate(body.layers):
        for hf_name, gguf_name in GGUF_NAMES.items():
            for weight_or_bias, tensor in layer.get_submodule(hf_name).named_parameters():
                if gguf_name in ("attn_q", "attn_k"):
                    tensor = _interleave_halves(tensor, config.head_dim)
                tensors[f"blk.{index}.{gguf_name}.{weight_or_bias}"] = tensor
    for name, tensor in tensors.items():
        stored = gguf.GGMLQuantizationType["F16" if tensor.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.detach().float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def merges_of(tokenizer: Any) -> list[str]:
    """Only a BPE tokenizer has merges."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    return [" ".join(pair) for pair in model.get("merges", [])]


def _add_vocabulary(writer: Any, tokenizer: Any, vocab_size: int) -> None:
    """llama-server needs this to turn ids into text. No pre-tokenizer is named, so prompts must be sent as ids."""
    named = tokenizer.convert_ids_to_tokens(range(vocab_size))
    added = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(named)])
    writer.add_token_types([CONTROL if index in added else NORMAL for index in range(vocab_size)])
    writer.add_token_merges(merges_of(tokenizer))


def _interleave_halves(weight: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Reorder each head for RoPE: transformers pairs i with i + head_dim / 2, and llama.cpp 2i with 2i + 1."""
    halves = weight.unflatten(0, (-1, 2, head_dim // 2))
    pairs = halves.transpose(1, 2)
    return pairs.flatten(0, 2)


def _rope_divisors(model: Any) -> torch.Tensor:
    """llama.cpp takes Llama 3's RoPE scaling as a divisor for each frequency."""
    head_dim = model.config.head_dim
    unscaled = model.config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
    return unscaled / model.model.rotary_emb.inv_freq


def gguf_bytes_read(path: Path) -> int:
    """Leave out an embedding table that is not also the head, as our own count does."""
    import gguf

    sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors}
    unread = sizes["token_embd.weight"] if "output.weight" in sizes else 0
    return sum(sizes.values()) - unread
