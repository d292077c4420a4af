"""A checkpoint in any weight format, as a transformers model."""

from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_max_memory
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from helpers.errors import UsageError, blaming
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.devices import pick_device, pick_dtype
from helpers.loading.failures import explaining_failures
from helpers.loading.hub import fetch_folder
from helpers.loading.multimodal import text_model_of
from helpers.loading.names import Name
from helpers.loading.objects import uncompiled, unwrap
from helpers.loading.quiet import quietly
from helpers.quant import bnb, lora
from helpers.quant.dense import dequantize_model
from helpers.quant.gptq.reading import read_gptq
from helpers.quant.gptq.settings import Settings


def load_gptq(path: Name, dtype: str | torch.dtype | None = None, device: str | torch.device | None = None) -> Any:
    """Load a GPTQ folder or Hub name as a transformers model whose weights stay packed. It needs no tokenizer."""
    checkpoint = Checkpoint.find(path)
    check_pairing(checkpoint, None, fast=False)
    if checkpoint.quantized != "gptq":
        raise UsageError(f"{path} has no GPTQ settings in config.json or quantize_config.json; use helpers.load.")
    return load_model(checkpoint, device=device, dtype=dtype)


def load_model(
    checkpoint: Checkpoint,
    quant: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> Any:
    """Load a transformers model, inside its adapter if it has one."""
    check_quant(quant, fast=False)
    check_pairing(checkpoint, quant, fast=False)
    chosen = pick_device(device)
    dtype, device_map = pick_dtype(dtype, chosen), _device_map(device, chosen)
    if checkpoint.quantized == "gptq":
        folder = fetch_folder(checkpoint.name, ["*.json", "*.safetensors"], checkpoint.revision)
        with explaining_failures(checkpoint.name), blaming(checkpoint.name), quietly():
            model = read_gptq(folder, checkpoint.config, dtype)
        model = _spread(model) if device_map == "sequential" else model.to(chosen)
    else:
        model = _from_pretrained(checkpoint, quant, device_map, dtype)
    return model if checkpoint.adapter is None else lora.attach(model, checkpoint.adapter)


def load_plain(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Load plain weights on the CPU: as they are stored or, after a merge or dequantization, in `dtype`."""
    checkpoint.refuse_adapter_among_weights()
    if checkpoint.adapter is None and checkpoint.quantized is None:
        return _from_pretrained(checkpoint, None, {"": "cpu"}, "auto")
    model = load_model(checkpoint, device="cpu", dtype=dtype)
    return dequantize_model(model) if checkpoint.adapter is None else lora.merge(model)


def plain_copy(model: Any, dtype: torch.dtype) -> Any:
    """A user's model as a plain text model, with its adapter merged and its weights dequantized, in `dtype`.

    `model` is not changed. If it is plain already, the result shares its weights, whatever their dtype.
    """
    model = uncompiled(unwrap(model))
    if hasattr(model, "peft_config"):
        model = lora.merge(deepcopy(model)).to(dtype)
    elif getattr(model.config, "quantization_config", None):
        model = dequantize_model(deepcopy(model)).to(dtype)
    return text_model_of(model)


def check_quant(quant: str | None, fast: bool) -> None:
    if quant not in (None, "nf4", "int8", "w8"):
        raise UsageError(
            f"quant is {quant!r}; pass 'nf4', 'int8', or 'w8' with fast=True (a GPTQ checkpoint needs no quant)."
        )
    if quant == "w8" and not fast:
        raise UsageError("quant='w8' runs only in the fast decoder; add fast=True, or pass quant='int8'.")
    if quant in ("nf4", "int8") and fast:
        raise UsageError(f"quant={quant!r} doesn't run in the fast decoder; pass quant='w8', or leave fast out.")


def check_pairing(checkpoint: Checkpoint, quant: str | None, fast: bool) -> None:
    if not checkpoint.quantized:
        return
    if checkpoint.quantized in ("gptq", "awq", "marlin"):
        with blaming(checkpoint.name):
            Settings.from_config(checkpoint.config.quantization_config)
    elif checkpoint.quantized not in ("bitsandbytes", *AUTO_QUANTIZER_MAPPING):
        raise UsageError(
            f"{checkpoint.name} is quantized with {checkpoint.quantized}, which nothing here reads; use a GPTQ release."
        )
    already = f"{checkpoint.name} is already quantized with {checkpoint.quantized}"
    if quant:
        raise UsageError(f"{already}; leave quant out, or pass the unquantized model.")
    if fast and checkpoint.quantized != "gptq":
        raise UsageError(f"{already}; leave fast out, or pass the unquantized model with quant='w8'.")


def _from_pretrained(checkpoint: Checkpoint, quant: str | None, device_map: Any, dtype: Any) -> Any:
    name, uses_bnb = checkpoint.name, quant is not None or checkpoint.quantized == "bitsandbytes"
    checkpoint.generation_config()
    folder = checkpoint.weight_files()[0].parent
    try:
        with explaining_failures(name), quietly(), bnb.quantizable(checkpoint.config) if uses_bnb else nullcontext():
            model, loaded = AutoModelForCausalLM.from_pretrained(
                folder,
                device_map=device_map,
                max_memory=_room_for_weights() if device_map == "sequential" and not uses_bnb else None,
                dtype=dtype,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,  # They are refused below, by name.
                output_loading_info=True,
                **({"quantization_config": bnb.bnb_config(quant, dtype)} if quant else {}),
            )
    except ImportError as error:
        raise UsageError(f"{name} needs a package that is not installed: {' '.join(str(error).split())}") from error
    model.name_or_path = model.config.name_or_path = name
    if uses_bnb:
        loaded["mismatched_keys"] = [*loaded["mismatched_keys"], *_misshapen_when_quantized(model)]
    _refuse_random_weights(name, loaded)
    if uses_bnb:
        bnb.settle(model, dtype)
    return model


def _misshapen_when_quantized(model: Any) -> list[tuple[str, torch.Size, torch.Size]]:
    """transformers doesn't check the shapes of what it quantizes, so compare with a model that holds no memory."""
    with quietly(), torch.device("meta"):
        expected = {key: weight.shape for key, weight in type(model)(deepcopy(model.config)).named_parameters()}
    stored = {key: (getattr(weight, "quant_state", None) or weight).shape for key, weight in model.named_parameters()}
    return [
        (key, stored[key], expected[key])
        for key in stored.keys() & expected.keys()
        if sorted(stored[key]) != sorted(expected[key])  # GPT-2's weights are transposed as they are quantized.
    ]


def _refuse_random_weights(name: str, loaded: dict[str, Any]) -> None:
    """transformers fills in what it can't load with random numbers, and only logs that."""
    if any(key.endswith(".qweight") for key in loaded["unexpected_keys"]):
        raise UsageError(f"{name} holds GPTQ or AWQ tensors but no settings; restore its quantize_config.json.")
    if missing := sorted(loaded["missing_keys"]):
        raise UsageError(
            f"{name} lacks {len(missing)} of the model's tensors, such as {missing[0]}; "
            "pass a complete checkpoint of a causal language model."
        )
    if loaded["mismatched_keys"]:
        key, stored, expected = min(loaded["mismatched_keys"])
        raise UsageError(
            f"{key} of {name} has shape {list(stored)}, but config.json calls for {list(expected)}; "
            "correct the config to match the weights."
        )


def _room_for_weights() -> dict[int | str, int] | None:
    """transformers fills a GPU to the brim before it goes on to the next. Keep a tenth for the cache of its layers."""
    filled = range(torch.cuda.device_count() - 1)
    if not filled:
        return None
    return {place: int(0.9 * free) if place in filled else free for place, free in get_max_memory().items()}


def _spread(model: Any) -> Any:
    """Fill the GPUs in order, with whole blocks, and keep a fifth of each for the cache and unpacked weights."""
    room: dict[int | str, int] = {
        gpu: int(0.8 * torch.cuda.mem_get_info(gpu)[0]) for gpu in range(torch.cuda.device_count())
    }
    places = infer_auto_device_map(model, room, no_split_module_classes=list(model._no_split_modules or ()))
    if "disk" in places.values():
        raise UsageError("The model doesn't fit in the free memory of the GPUs; free some, or pass device='cpu'.")
    return dispatch_model(model, places)


def _device_map(asked: str | torch.device | None, chosen: torch.device) -> str | dict[str, torch.device]:
    """Left to choose among GPUs, fill the first and go on to the next only if the model doesn't fit."""
    return "sequential" if asked is None and chosen.type == "cuda" else {"": chosen}
