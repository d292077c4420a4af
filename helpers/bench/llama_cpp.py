"""llama.cpp as a peer, through the optional `llama-cpp-python` and `gguf`.

llama.cpp gets token ids and an argmax, so it does less work for each token than our `generate` does.
"""

from pathlib import Path
from typing import Any

import numpy
import torch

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


def write_gguf(model: Any, path: Path, kind: str) -> None:
    """Write a Llama model, with no tokenizer, and with every matrix in the format `kind`, such as F16 or Q8_0."""
    import gguf

    config, body = model.config, model.model
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))

    tensors = {"token_embd": body.embed_tokens.weight, "output_norm": body.norm.weight}
    if not config.tie_word_embeddings:
        tensors["output"] = model.lm_head.weight
    for index, layer in enumerate(body.layers):
        for hf_name, gguf_name in GGUF_NAMES.items():
            weight = layer.get_submodule(hf_name).weight
            if gguf_name in ("attn_q", "attn_k"):
                weight = _interleave_halves(weight, config.head_dim)
            tensors[f"blk.{index}.{gguf_name}"] = weight
    for name, weight in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight.detach().float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleave_halves(weight: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Reorder each head for RoPE: transformers pairs i with i + head_dim / 2, and llama.cpp 2i with 2i + 1."""
    halves = weight.unflatten(0, (-1, 2, head_dim // 2))
    pairs = halves.transpose(1, 2)
    return pairs.flatten(0, 2)


class LlamaCpp:
    def __init__(self, path: Path) -> None:
        import llama_cpp

        threads = torch.get_num_threads()
        self._llama = llama_cpp.Llama(str(path), n_ctx=1280, n_threads=threads, n_threads_batch=threads, verbose=False)
        self._logits = llama_cpp.llama_get_logits_ith

    def generate(self, prompt: list[int], new_tokens: int) -> list[int]:
        self._llama.reset()
        reply: list[int] = []
        for _ in range(new_tokens):
            self._llama.eval(reply[-1:] or prompt)
            logits = numpy.ctypeslib.as_array(self._logits(self._llama.ctx, -1), (self._llama.n_vocab(),))
            reply.append(int(logits.argmax()))
        return reply
