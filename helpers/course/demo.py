"""What the lessons' demo cells share."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from pathlib import PurePath
from typing import Any, TypeVar

import torch
import transformers
from transformers.pytorch_utils import Conv1D

import helpers
from helpers.bench.timing import time_on
from helpers.course.notebook.guide import NoModel
from helpers.errors import UsageError
from helpers.loading.devices import pick_device
from helpers.loading.names import course_model

T = TypeVar("T")

MODEL = course_model()
GPT2 = "openai-community/gpt2"
TICK_SECONDS = 2


def size(full: T, quick: T) -> T:
    """Return `quick` when DECODELAB_QUICK=1 asks for short demos, and otherwise `full`."""
    return quick if os.environ.get("DECODELAB_QUICK") == "1" else full


def gpu(otherwise: str = "This demo is skipped.") -> torch.device | None:
    """Return the CUDA GPU that torch can use. With none, say what the lesson does `otherwise`, and how to get one."""
    device = pick_device()
    if device.type == "cuda":
        time_on(device)  # Timers wait for the current card, which may be one that torch can't use.
        return device
    print(f"No usable CUDA GPU. {otherwise} On Colab: Runtime > Change runtime type > T4 GPU.")
    return None


@contextmanager
def working(title: str) -> Iterator[None]:
    """Print dots during a long step, and then its time."""
    done, start = threading.Event(), time.monotonic()

    def tick() -> None:
        while not done.wait(TICK_SECONDS):
            print(".", end="", flush=True)

    print(f"{title} .", end="", flush=True)
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        print(f" {time.monotonic() - start:.0f} s", flush=True)


def load(name: str = MODEL, *, quiet: bool = False, **options: Any) -> Any:
    """`helpers.load`, with a failure shown as a message. For a learner, Run All goes on after that message.

    `quiet` prints no dots, for a caller that prints its own.
    """
    transformers.logging.set_verbosity_error()
    try:
        with nullcontext() if quiet else working(f"Loading {PurePath(name).name}"):
            return helpers.load(name, **options)
    except UsageError as error:
        raise NoModel(str(error)) from None


def load_model(name: str = MODEL) -> tuple[Any, Any]:
    """Return a transformers model and its tokenizer, on the CPU and in fp32, as the exercises assume."""
    lm = load(name, device="cpu", dtype="float32")
    return lm.as_transformers(), lm.tokenizer


def copy_in(model: Any, dtype: torch.dtype) -> Any:
    """A copy of the model, with its weights rounded to `dtype`."""
    converted = deepcopy(model).to(dtype)
    for layer in converted.modules():
        if isinstance(layer, Conv1D):  # As GPT-2 lays its weights out, bf16 is ten times slower on some CPUs.
            layer.weight.data = layer.weight.data.T.contiguous().T
    return converted
