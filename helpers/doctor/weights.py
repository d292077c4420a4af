"""Faults in the weights: overflows, layers that differ from the reference's, and misread quantized layers."""

from collections import Counter
from collections.abc import Iterator
from math import log
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.axes import Float, Int
from helpers.doctor.report import Finding, Report
from helpers.loading.devices import dtype_name
from helpers.loading.objects import evaluating
from helpers.quant.damage import mean_kl, relative_error
from helpers.quant.gptq.formats import format_cure, seems_mislabelled
from helpers.quant.gptq.layouts import original_format
from helpers.quant.gptq.linear import GptqLinear, gptq_layers
from helpers.quant.gptq.settings import Settings
from helpers.quant.rescaling import is_norm
from helpers.quant.tracing import LayerTrace, plain_name, trace_layers

FP16_MAX = torch.finfo(torch.float16).max
HEAVY_DAMAGE = 1.0  # A KL divergence, in nats per token.
NORM_TOLERANCE = 0.005  # Casting a norm to bf16 changes it by less.


def examine_weights(
    model: Any, ids: Int[Tensor, "batch seq"], reference: Any, tolerance: float | None, is_text: bool
) -> Report:
    stored_as = original_format(model)
    is_rescaled = stored_as != "GPTQ" and reference is not None and _norms_differ(model, reference)
    traces, logits = trace_layers(model, ids, reference, tolerance, is_rescaled=is_rescaled)
    misreads = dict(_misreads(model))
    findings = [_find_overflow(traces, model.dtype)]
    if misreads:
        name, cause = next(iter(misreads.items()))
        findings.append(Finding("fault", stored_as, f"{name} {cause} Layers affected: {len(misreads)}."))
    elif stored_as != "GPTQ":
        findings.append(Finding("ok", stored_as, _describe_layers(model)))
    elif (layers := gptq_layers(model).values()) and seems_mislabelled(layers):
        message = f"The zero points average one level from the middle, so probably {format_cure(layers)}."
        findings.append(Finding("fault", "GPTQ", message))
    first_bad_layer = next((trace.name for trace in traces if trace.is_bad or trace.name in misreads), None)
    kl = None
    if is_rescaled:
        message = (
            "The norms differ from the reference's, as after AWQ or SmoothQuant, so they are not compared, "
            "and each linear layer is compared after fitting a scale to each of its inputs and outputs."
        )
        findings.append(Finding("note", "rescaling", message))
    if reference is not None:
        findings.append(_compare_layers(traces))
    if logits.isfinite().all():
        if reference is not None:
            kl = _kl(reference, ids, logits)
            findings.append(_damage(kl, has_bad_layer=first_bad_layer is not None))
        elif is_text:
            findings.append(_fluency(ids, logits))
    return Report(tuple(findings), first_bad_layer, kl)


def _norms_differ(model: Any, reference: Any) -> bool:
    """A compressed-tensors config doesn't say whether its channels were rescaled, so look at the norms."""
    norms = {plain_name(name): module for name, module in model.named_modules() if is_norm(module)}
    return any(
        relative_error(expected.weight.float().cpu(), norms[name].weight.float().cpu()) > NORM_TOLERANCE
        for name, expected in reference.named_modules()
        if name in norms
    )


def _describe_layers(model: Any) -> str:
    counts = Counter(
        (layer.bits, layer.group_size if len(layer.scales) > 1 else 0) for layer in gptq_layers(model).values()
    )
    kinds = [
        f"{count} of {bits} bits " + (f"in groups of {size}" if size else "with one scale for each output")
        for (bits, size), count in counts.most_common()
    ]
    return f"layers: {', '.join(kinds)}"


def _find_overflow(traces: list[LayerTrace], dtype: torch.dtype) -> Finding:
    kind = dtype_name(dtype)
    for trace in traces:
        if trace.overflows:
            where = trace.name if trace.input_is_finite else f"The arithmetic just before {trace.name}"
            cure = (
                "cure any other fault, or load in bfloat16"
                if dtype == torch.float16
                else "check its weights for inf and NaN"
            )
            return Finding("fault", "overflow", f"{where} is the first to give inf or NaN in {kind}; {cure}.")
    for trace in traces:
        if trace.peak > FP16_MAX:
            message = f"None in {kind}, but {trace.name} reaches {trace.peak:.3g}; don't load this model in float16."
            return Finding("note", "overflow", message)
    highest = max(traces, key=lambda trace: trace.peak)
    return Finding("ok", "overflow", f"none in {kind}; the largest value is {highest.peak:.5g}, in {highest.name}")


def _compare_layers(traces: list[LayerTrace]) -> Finding:
    compared = [trace for trace in traces if trace.error is not None and not trace.overflows]
    for trace in compared:
        if trace.is_bad:
            message = (
                f"{trace.name} is the first to differ from the reference, by {trace.error:.1%} "
                f"where {trace.allowed:.1%} is allowed; its weights are misread or damaged, "
                "or the reference is not the model that it came from."
            )
            return Finding("fault", "layers", message)
    worst = max((trace.error or 0 for trace in compared), default=0)
    return Finding("ok", "layers", f"{len(compared)} finite layers follow the reference, at worst {worst:.1%} off")


def _misreads(model: Any) -> Iterator[tuple[str, str]]:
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


@torch.no_grad()
def _kl(reference: Any, ids: Int[Tensor, "batch seq"], logits: Float[Tensor, "batch seq vocab"]) -> float:
    with evaluating(reference.modules()):
        expected = reference(input_ids=ids.to(reference.device), use_cache=False).logits.cpu()
    vocab_size = min(expected.shape[-1], logits.shape[-1])
    return mean_kl(expected[..., :vocab_size], logits[..., :vocab_size])


def _damage(kl: float, has_bad_layer: bool) -> Finding:
    message = f"KL from the reference is {kl:.3g} nats a token"
    if kl <= HEAVY_DAMAGE:
        return Finding("ok", "damage", message)
    cure = "cure that layer" if has_bad_layer else "use more bits or smaller groups, and compare the two configs"
    return Finding("note", "damage", f"{message}; that is heavy damage, so {cure}.")


def _fluency(ids: Int[Tensor, "batch seq"], logits: Float[Tensor, "batch seq vocab"]) -> Finding:
    loss = F.cross_entropy(logits[0, :-1], ids[0, 1:]).item()
    uniform_loss = log(logits.shape[-1])
    message = f"The loss on the text is {loss:.2f} nats a token, where guessing gives {uniform_loss:.2f}"
    if loss < 0.8 * uniform_loss:
        return Finding("ok", "fluency", message)
    return Finding("note", "fluency", f"{message}, so expect gibberish; pass a reference to find the layer.")
