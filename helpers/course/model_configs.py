"""The fields of four real models' config.json that decide the size of a KV cache."""

from typing import Any


def make_config(layers: int, hidden_size: int, heads: int, **rest: Any) -> dict[str, Any]:
    return {"num_hidden_layers": layers, "hidden_size": hidden_size, "num_attention_heads": heads, **rest}


CONFIGS = {
    "SmolLM2-135M": make_config(30, 576, 9, num_key_value_heads=3),
    "Llama-2-7B": make_config(32, 4096, 32),
    "Llama-3.1-8B": make_config(32, 4096, 32, num_key_value_heads=8),
    "Falcon-7B": make_config(32, 4544, 71, multi_query=True),
}
