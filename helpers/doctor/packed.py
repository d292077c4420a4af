"""What the doctor can tell from a model's GPTQ, AWQ or compressed-tensors layers, without running the model."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from helpers.doctor.report import Finding
from helpers.quant.damage import relative_error
from helpers.quant.gptq.formats import format_cure, seems_mislabelled
from helpers.quant.gptq.layouts import original_format
from helpers.quant.gptq.linear import GptqLinear, gptq_layers
from helpers.quant.gptq.settings import Settings
from helpers.quant.rescaling import is_norm
from helpers.quant.tracing import plain_name

NORM_TOLERANCE = 0.005  # Casting a norm to bf16 changes it by less.


def examine_packed_layers(model: Any, misreads: dict[str, str]) -> Iterator[Finding]:
    stored_as = original_format(model)
    if misreads:
        name, cause = next(iter(misreads.items()))
        yield Finding("fault", stored_as, f"{name} {cause} Layers affected: {len(misreads)}.")
    elif stored_as != "GPTQ":
        yield Finding("ok", stored_as, _describe_layers(model))
    elif (layers := gptq_layers(model).values()) and seems_mislabelled(layers):
        message = f"The zero points average one level from the middle, so probably {format_cure(layers)}."
        yield Finding("fault", "GPTQ", message)


def seems_rescaled(model: Any, reference: Any) -> bool:
    """A compressed-tensors config doesn't say whether AWQ or SmoothQuant rescaled it, so look at the norms."""
    if original_format(model) == "GPTQ":
        return False
    norms = {plain_name(name): module for name, module in model.named_modules() if is_norm(module)}
    return any(
        relative_error(expected.weight.float().cpu(), norms[name].weight.float().cpu()) > NORM_TOLERANCE
        for name, expected in reference.named_modules()
        if name in norms
    )


def find_misreads(model: Any) -> Iterator[tuple[str, str]]:
    """Yield each GPTQ layer that contradicts the checkpoint's settings, and the cause. This needs no reference."""
    quantization_config = getattr(model.config, "quantization_config", None)
    if not isinstance(quantization_config, dict):  # Other loaders store an object here, and don't use GptqLinear.
        return
    for name, layer in gptq_layers(model).items():
        if cause := _misread(layer, Settings.from_config(quantization_config).of_layer(plain_name(name))):
            yield plain_name(name), cause


def _misread(layer: GptqLinear, settings: Settings) -> str | None:
    middle = 2 ** (layer.bits - 1)
    if settings.sym and len(wrong := layer.zeros[layer.zeros != middle]):
        found = int(wrong[0])
        cause = {
            middle & 0x0F: "it was masked with & 0x0f, as if it had 4 bits",
            middle - 1: "the stored value is one less, so checkpoint_format should be gptq",
            middle + 1: "one was added to a value stored as it is, so checkpoint_format should be gptq_v2",
        }.get(found, "qzeros is damaged, or sym should be false")
        return f"has a zero point of {found}, where symmetric {layer.bits} bits have {middle}: {cause}."
    if settings.act_order and len(layer.scales) > 1 and bool((layer.g_idx.diff() >= 0).all()):
        return "has its groups in input order despite desc_act: g_idx was ignored, or desc_act should be false."
    return None


def _describe_layers(model: Any) -> str:
    counts = Counter(map(_describe_layer, gptq_layers(model).values()))
    return "layers: " + ", ".join(f"{count} of {kind}" for kind, count in counts.most_common())


def _describe_layer(layer: GptqLinear) -> str:
    groups = f"in groups of {layer.group_size}" if len(layer.scales) > 1 else "with one scale for each output"
    return f"{layer.bits} bits {groups}"
