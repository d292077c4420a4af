"""LLM inference for GPU and CPU, written to be read.

    lm = helpers.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    lm.generate([[{"role": "user", "content": "Hello"}]])[0].text

`import decodelab` gives the same library, also in a project that has a helpers.py of its own.
Names are imported on first use, so that the command line starts without waiting for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from helpers.aot.exporting import export as export
    from helpers.chat import Chat as Chat
    from helpers.completion import Completion as Completion
    from helpers.doctor.checkpoint import diagnose as diagnose
    from helpers.errors import UsageError as UsageError
    from helpers.language_model import LanguageModel as LanguageModel
    from helpers.loader import load as load
    from helpers.quant.merging import merge_adapter as merge_adapter
    from helpers.quant.models import load_gptq as load_gptq
    from helpers.quant.quantizing import quantize_gptq as quantize_gptq

_HOMES = {
    "Chat": "chat",
    "Completion": "completion",
    "LanguageModel": "language_model",
    "UsageError": "errors",
    "diagnose": "doctor.checkpoint",
    "export": "aot.exporting",
    "load": "loader",
    "load_gptq": "quant.models",
    "merge_adapter": "quant.merging",
    "quantize_gptq": "quant.quantizing",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
