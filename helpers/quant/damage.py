"""Measuring how far a quantized model is from the original model."""

from importlib.resources import files

from torch import Tensor

from helpers.axes import Float


def mean_kl(reference: Float[Tensor, "*token vocab"], logits: Float[Tensor, "*token vocab"]) -> float:
    """KL(reference || model) between next-token distributions, in nats, averaged over tokens. 0 means no damage."""
    expected, actual = reference.float().log_softmax(dim=-1), logits.float().log_softmax(dim=-1)
    terms = expected.exp() * (expected - actual)
    kl = terms.masked_fill(expected.isneginf(), 0).sum(dim=-1).mean()
    return kl.clamp(min=0).item()  # For equal distributions, rounding can leave the sum just below 0.


def relative_error(reference: Float[Tensor, "*shape"], actual: Float[Tensor, "*shape"]) -> float:
    """The size of the difference, as a fraction of the size of the reference."""
    reference, actual = reference.float(), actual.float()
    return ((actual - reference).norm() / reference.norm().clamp(min=1e-12)).item()


def calibration_text() -> str:
    """English prose for calibrating a quantizer."""
    return (files(__package__) / "calibration.txt").read_text(encoding="utf-8")


def held_out_text() -> str:
    """English prose for measuring the damage. It shares no subject with `calibration_text`."""
    return (files(__package__) / "held_out.txt").read_text(encoding="utf-8")
