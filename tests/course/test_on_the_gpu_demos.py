"""Lesson 15's cells as a learner with a GPU runs them, on a tiny model, with the CPU standing in for the GPU."""

import pytest
import torch

from helpers.course import demo
from helpers.course.lessons import notebook_path, solutions_folder
from helpers.course.notebook.outline import read_cells
from helpers.course.on_the_gpu import graphs
from tests.course.pretend_gpu import GPU, PretendGpu
from tests.course.trials import run_cell
from tests.support import save_tiny

ON_THE_GPU = {"load", "race", "real-trace", "toy-graph", "replayed", "measured"}


def replay_unwatched(calls, replay=graphs._replay_on_cpu):
    """A replay also runs on torch's own temporary tensors, which the pretend GPU has never seen."""
    with torch._C.DisableTorchFunction():
        replay(calls)


@pytest.mark.slow
def test_no_demo_mixes_the_two_devices(tmp_path, monkeypatch, capsys):
    loaded, pretend, shown = demo.load_model(str(save_tiny(tmp_path))), PretendGpu(), []
    monkeypatch.setenv("DECODELAB_QUICK", "1")
    monkeypatch.setattr(demo, "load_model", lambda: loaded)
    monkeypatch.setattr(demo, "gpu", lambda _: GPU)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a pretend GPU")
    monkeypatch.setattr(graphs, "_replay_on_cpu", replay_unwatched)

    names = {"__name__": "__main__", "display": shown.append}
    for cell in read_cells(notebook_path("15_on_the_gpu", solutions_folder())):
        if cell["id"].removeprefix("15-") in ON_THE_GPU:
            with pretend:
                run_cell(cell["source"], names)
        elif cell["cell_type"] == "code" and not cell["id"].endswith(("-check", "-run")):
            run_cell(cell["source"], names)

    printed = capsys.readouterr().out
    assert pretend.linear_calls and "the real model, on the GPU" in printed and len(shown) == 1
    assert printed.count("The same as the plain step's texts: True") == 2
