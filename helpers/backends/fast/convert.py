"""From a transformers model to our decoder: what it can run, and the fusing of its projections."""

from typing import Any

import torch
from torch import Tensor, nn

from helpers.backends.fast.decoder import Decoder, Shape
from helpers.backends.fast.memory import WeightStore, return_freed_memory
from helpers.backends.fast.ops import TorchOps, quantize
from helpers.errors import UsageError

FAMILIES = ("llama", "mistral", "qwen2")
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # The others change their frequencies as a row grows.


def require_supported(config: Any, quant: str | None = None) -> None:
    """Refuse, from the configuration alone, whatever the decoder would get wrong."""
    if quant not in (None, "w8"):
        raise UsageError(f"The fast decoder has no quant={quant!r}; pass 'w8', or leave it out.")
    if config.model_type not in FAMILIES:
        obstacle = f"the {config.model_type} architecture"
    elif (stored := getattr(config, "quantization_config", None)) and dict(stored).get("quant_method") != "gptq":
        obstacle = "quantized checkpoints other than GPTQ"  # Which is unpacked as it loads.
    elif config.hidden_act != "silu":
        obstacle = f"the {config.hidden_act} activation"
    elif config.rope_parameters["rope_type"] not in FIXED_ROPE_TYPES:
        obstacle = f"{config.rope_parameters['rope_type']} RoPE scaling"
    else:
        return
    raise UsageError(
        f"The fast decoder and its packages run Llama, Mistral and Qwen2 models, but not {obstacle}; "
        "load this one without fast=True."
    )


@torch.no_grad()
def convert(model: Any, ops: TorchOps, device: torch.device, dtype: torch.dtype, quant: str | None = None) -> Decoder:
    """Copy the weights into the form that `ops` reads. The model is not changed, and nothing of it is kept."""
    require_supported(model.config, quant)
    config, body = model.config, model.model
    rope = type(body.rotary_emb)(config)  # A fresh one: model.to(bfloat16) rounds the model's own frequencies.
    store = WeightStore(device)
    weights = {"frequencies": store.copy(rope.inv_freq)}

    def add(name: str, *linears: nn.Linear, norm: Any = None) -> None:
        parts = _fuse(linears, ops, dtype, quant)
        if norm is not None:
            parts["gain"] = norm.weight.to(dtype)
        weights.update({f"{name}.{part}": store.copy(tensor) for part, tensor in parts.items()})

    add("head", model.lm_head, norm=body.norm)
    if not torch.equal(body.embed_tokens.weight, model.lm_head.weight):
        weights["embedding"] = store.copy(body.embed_tokens.weight)
    for index, layer in enumerate(body.layers):
        attention, mlp = layer.self_attn, layer.mlp
        add(f"{index}.qkv", attention.q_proj, attention.k_proj, attention.v_proj, norm=layer.input_layernorm)
        add(f"{index}.out", attention.o_proj)
        add(f"{index}.gate_up", mlp.gate_proj, mlp.up_proj, norm=layer.post_attention_layernorm)
        add(f"{index}.down", mlp.down_proj)
    return_freed_memory()

    shape = Shape(
        vocab_size=config.vocab_size,
        dim=config.hidden_size,
        mlp_dim=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=body.layers[0].self_attn.head_dim,
        eps=config.rms_norm_eps,
        rope_scale=float(rope.attention_scaling),
        windows=tuple(_window(config, layer.self_attn) for layer in body.layers),
    )
    return Decoder(shape, weights, ops)


def _fuse(linears: tuple[nn.Linear, ...], ops: TorchOps, dtype: torch.dtype, quant: str | None) -> dict[str, Tensor]:
    """Stack layers that read the same input, so that one product does the work of all."""
    weight = torch.cat([linear.weight for linear in linears])
    if quant:
        pieces = [quantize(rows) for rows in weight.split(1024)]  # In pieces, to keep the fp32 copies small.
        weight, scales = (torch.cat(part) for part in zip(*pieces, strict=True))
        parts = {"weight": ops.arrange(weight, dtype), "scales": ops.arrange(scales, torch.float16)}
    else:
        parts = {"weight": ops.arrange(weight, dtype)}
    if linears[0].bias is not None:
        parts["bias"] = torch.cat([linear.bias for linear in linears]).to(dtype)
    return parts


def _window(config: Any, attention: Any) -> int:
    """Mistral has one window for all layers, and Qwen2 one for each. Llama ignores the setting."""
    holder = config if config.model_type == "mistral" else attention
    return getattr(holder, "sliding_window", None) or 0
