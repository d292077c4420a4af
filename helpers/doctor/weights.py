"""Faults in the weights: overflows, layers that differ from the reference's, and misread quantized layers."""

from math import log
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.axes import Float, Int
from helpers.doctor.packed import examine_packed_layers, find_misreads, seems_rescaled
from helpers.doctor.report import Finding, Report
from helpers.loading.devices import dtype_name
from helpers.loading.objects import evaluating
from helpers.quant.damage import mean_kl
from helpers.quant.tracing import LayerTrace, trace_layers

FP16_MAX = torch.finfo(torch.float16).max
HEAVY_DAMAGE = 1.0  # A KL divergence, in nats per token.


def examine_weights(
    model: Any, ids: Int[Tensor, "batch seq"], reference: Any, tolerance: float | None, is_text: bool
) -> Report:
    is_rescaled = reference is not None and seems_rescaled(model, reference)
    traces, logits = trace_layers(model, ids, reference, tolerance, is_rescaled=is_rescaled)
    misreads = dict(find_misreads(model))
    findings = [_find_overflow(traces, model.dtype), *examine_packed_layers(model, misreads)]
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
            findings.append(_damage(kl, first_bad_layer is not None, is_rescaled))
        elif is_text:
            findings.append(_fluency(ids, logits))
    return Report(tuple(findings), first_bad_layer, kl)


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


@torch.no_grad()
def _kl(reference: Any, ids: Int[Tensor, "batch seq"], logits: Float[Tensor, "batch seq vocab"]) -> float:
    with evaluating(reference.modules()):
        expected = reference(input_ids=ids.to(reference.device), use_cache=False).logits.cpu()
    vocab_size = min(expected.shape[-1], logits.shape[-1])
    return mean_kl(expected[..., :vocab_size], logits[..., :vocab_size])


def _damage(kl: float, has_bad_layer: bool, is_rescaled: bool) -> Finding:
    message = f"KL from the reference is {kl:.3g} nats a token"
    if kl <= HEAVY_DAMAGE:
        return Finding("ok", "damage", message)
    cure = "cure that layer" if has_bad_layer else "use more bits or smaller groups, and compare the two configs"
    if is_rescaled and not has_bad_layer:
        cure += "; or the rescaled norms and layers don't cancel, and the model must be quantized again"
    return Finding("note", "damage", f"{message}; that is heavy damage, so {cure}.")


def _fluency(ids: Int[Tensor, "batch seq"], logits: Float[Tensor, "batch seq vocab"]) -> Finding:
    loss = F.cross_entropy(logits[0, :-1], ids[0, 1:]).item()
    uniform_loss = log(logits.shape[-1])
    message = f"The loss on the text is {loss:.2f} nats a token, where guessing gives {uniform_loss:.2f}"
    if loss < 0.8 * uniform_loss:
        return Finding("ok", "fluency", message)
    return Finding("note", "fluency", f"{message}, so expect gibberish; pass a reference to find the layer.")
