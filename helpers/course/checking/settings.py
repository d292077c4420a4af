"""Process-wide settings that a notebook may change, and that a check must not depend on."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

RECURSION_LIMIT = 1000  # Python's default. A higher limit is left alone, since a recursive answer may need it.


@dataclass(frozen=True)
class _Setting:
    read: Callable[[], Any]
    write: Callable[[Any], object]
    standard: Any


def _default_device() -> torch.device | None:
    """`torch.get_default_device()` makes a tensor, so it raises when the default is a GPU that is not there."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


def _set_function_modes(modes: Sequence[Any]) -> None:
    for _ in torch.overrides._get_current_function_mode_stack():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The notebook has mixed torch's two ways to set TF32, so there is no one value to put back.
        return "highest"


_SETTINGS = (
    _Setting(_default_device, torch.set_default_device, None),
    # `with torch.device("cuda"):` is a function mode. So is the default device, which must therefore be unset first.
    _Setting(torch.overrides._get_current_function_mode_stack, _set_function_modes, []),
    _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    _Setting(torch.is_grad_enabled, torch.set_grad_enabled, True),
    _Setting(partial(torch.is_autocast_enabled, "cpu"), partial(torch.set_autocast_enabled, "cpu"), False),
    _Setting(_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    _Setting(torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp, True),  # On a CPU too.
    _Setting(torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp, True),
    _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled, False),
    _Setting(
        lambda: (
            torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
        ),
        torch.use_deterministic_algorithms,
        False,
    ),
    _Setting(lambda: min(sys.getrecursionlimit(), RECURSION_LIMIT), sys.setrecursionlimit, RECURSION_LIMIT),
)


def reset_settings() -> list[tuple[_Setting, Any]]:
    """Give each setting its standard value. Return the settings that had another, each with that value."""
    changed = []
    for setting in _SETTINGS:
        if (value := setting.read()) != setting.standard:
            setting.write(setting.standard)
            changed.append((setting, value))
    return changed


@contextmanager
def standard_settings() -> Iterator[None]:
    """Run a block under the standard settings, and then put the notebook's own settings back."""
    changed = reset_settings()
    try:
        with torch.inference_mode(False):
            yield
    finally:
        reset_settings()
        for setting, value in reversed(changed):
            setting.write(value)
