"""Which NVIDIA cards this build of torch can run on. torch lists the others too, and fails at their first kernel."""

import re

import torch


def visible_gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_available() else 0)  # The count ignores a bad driver.


def usable_gpus() -> list[int]:
    return [gpu for gpu in visible_gpus() if not gpu_problem(gpu)]


def gpu_problem(gpu: int | None) -> str | None:
    """Why torch can't run on a card, and the cure. It is None if torch can. `gpu=None` means the current card."""
    architectures = torch.cuda.get_arch_list() if torch.version.cuda else []  # AMD's cards have other rules.
    if not architectures:
        return None
    major, minor = capability = torch.cuda.get_device_capability(gpu)
    if any(_runs_on(architecture, capability) for architecture in architectures):
        return None
    return (
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(gpu)}, which is sm_{major}{minor}, "
        f"but only for {', '.join(architectures)}; install a build for that card from "
        "https://pytorch.org/get-started/locally/ (an older card needs an older CUDA)."
    )


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Machine code, such as sm_80, runs on the later cards of its major version. PTX, such as compute_80, runs on all
    later cards, since the driver compiles it. torch's own check ignores that, and warns of cards that work.
    """
    built_for = divmod(int(re.findall(r"\d+", architecture)[0]), 10)
    is_ptx = architecture.startswith("compute_")
    return built_for <= capability and (is_ptx or built_for[0] == capability[0])
