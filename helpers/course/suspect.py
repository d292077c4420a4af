"""The faulty loader that lesson 08 investigates. Reading on gives the ending away."""

from pathlib import Path
from typing import Any

import helpers
from helpers.course import demo
from helpers.quant.damage import calibration_text
from helpers.quant.dense import dequantize_model
from helpers.quant.gptq.linear import gptq_layers


def make_checkpoint(out: Path, bits: int) -> Path:
    """Quantize the course's model as in the report: groups of 32, act-order, symmetric.

    A GPU would calibrate in 16 bits, and so give its owner another checkpoint than the one that the lesson describes.
    """
    method, text = demo.size(("gptq", calibration_text()), quick=("rtn", calibration_text()[:600]))
    return helpers.quantize_gptq(
        demo.MODEL, out, bits, group_size=32, act_order=True, sym=True, method=method, calibration=text, device="cpu"
    )


def suspect_loader(folder: Path, dtype: str) -> Any:
    """Read a checkpoint as AutoGPTQ 0.7's CUDA kernels do, into plain linear layers on the CPU."""
    model = helpers.load_gptq(folder, dtype, device="cpu")
    for layer in gptq_layers(model).values():
        layer.zeros &= 0x0F
    return dequantize_model(model)
