"""The GPU demos of lessons 02, 06 and 09: their own cells, on tiny models, with the CPU standing in for the GPU."""

import re
from pathlib import Path

import nbformat
import pytest
import torch

from helpers.backends.fast.batch import Batch
from helpers.course import demo, suspect
from helpers.course.lessons import lesson_names, notebook_path, solutions_folder
from helpers.course.notebook.names import Names
from tests.course.pretend_gpu import GPU, PretendGpu
from tests.support import save_tiny

CELLS = {
    cell.id: cell.source
    for lesson in lesson_names(solutions_folder())
    for cell in nbformat.read(notebook_path(lesson, solutions_folder()), as_version=4).cells
    if cell.cell_type == "code" and lesson < "15"
}
EARLIER_CELLS = {
    "02": "setup no-pad-token",
    "09": "setup two-speeds machine roofline",
}
SHOWN = {
    "02": ["on the GPU and on the CPU"],
    "09": ["CPU: model.generate", "GPU: model.generate", "CPU: prefill of 128", "GPU: 2 prefills of 128"],
}


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """The demos load tiny models, and a model that they load for the GPU is on the pretend GPU."""
    pretend, real_load = PretendGpu(), demo.load
    folders = {
        demo.GPT2: save_tiny(tmp_path / "gpt2", "gpt2"),
        demo.MODEL: save_tiny(tmp_path / "llama", hidden_size=64, max_position_embeddings=8192),
    }

    def load(name=demo.MODEL, **options):
        with pretend.paused():  # transformers loads in threads, where no mode is active.
            lm = real_load(str(folders[name]), **options)
            if options["device"] == GPU:
                model = lm.as_transformers()
                if options.get("fast"):
                    pretend.hold([dict(lm.backend.model.weights), lm.backend.store.pool.blocks])
                    lm.backend.device = GPU
                states = [vars(p.quant_state) for p in model.parameters() if hasattr(p, "quant_state")]
                nested = [vars(state["state2"]) for state in states]
                pretend.hold([model.state_dict(), list(model.buffers()), states, nested])
        return lm

    monkeypatch.setenv("DECODELAB_QUICK", "1")
    monkeypatch.setattr(demo, "load", load)
    monkeypatch.setattr(demo, "gpu", lambda: GPU)
    return pretend


@pytest.mark.slow
@pytest.mark.parametrize("lesson", EARLIER_CELLS)
def test_a_gpu_demo_mixes_no_devices_changes_nothing_frees_its_memory_and_runs_again(lesson, pretend):
    shown, source = [], CELLS[f"{lesson}-gpu"]
    names = {"display": shown.append}
    for cell in EARLIER_CELLS[lesson].split():
        exec(CELLS[f"{lesson}-{cell}"], names)
    before = {name: value for name, value in names.items() if name != "mine"}  # Each demo that needs `mine` sets it.
    weights = {name: weight.clone() for name, weight in names["model"].state_dict().items()}

    for _ in range(2):
        with pretend:
            exec(source, names)
        assert pretend.linear_calls and not pretend.memory

    assert len(shown) == 2 and [text for text in SHOWN[lesson] if text not in shown[1]] == []
    assert [name for name, value in before.items() if names[name] is not value] == []
    torch.testing.assert_close(names["model"].state_dict(), weights, rtol=0, atol=0)


@pytest.mark.slow
def test_lesson_06_measures_every_format_on_the_gpu_and_frees_its_memory(pretend, monkeypatch):
    monkeypatch.setenv("DECODELAB_OPS", "torch")
    monkeypatch.setattr(demo, "gpu", lambda otherwise: GPU)
    monkeypatch.setattr(Batch, "to", lambda batch, device: Batch(*(tensor.to(device) for tensor in batch)))
    names = {}
    for cell in ("setup", "load", "reference"):
        exec(CELLS[f"06-{cell}"], names)
    with pretend:
        exec(CELLS["06-every-format"], names)
    assert pretend.linear_calls and not pretend.memory
    assert [row.ops for row in names["results"].values()] == ["transformers"] * 4 + ["fast decoder, plain torch"] * 5
    assert names["results"]["fp32"].kl < 1e-6


def test_the_pretend_gpu_refuses_what_cuda_would():
    with PretendGpu() as pretend:
        here = torch.ones(2)
        there = here.to(GPU) * torch.tensor(2.0)
        assert there.device == GPU != here.device and len(pretend.memory) == 1
        assert (there.cpu() + here).tolist() == (there + torch.ones(2, device=there.device)).tolist() == [3, 3]
        with pytest.raises(AssertionError, match="cat mixes devices"):
            torch.cat([here, there[:1]])


@pytest.mark.parametrize("lesson", EARLIER_CELLS)
def test_with_no_gpu_a_demo_says_so_in_one_line_and_no_other_cell_needs_it(lesson, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    source = CELLS[f"{lesson}-gpu"]
    exec(source, {"demo": demo, "torch": torch})
    assert re.fullmatch(r"No usable CUDA GPU\. .*Colab.*\n", capsys.readouterr().out)
    others = [Names.of(code) for name, code in CELLS.items() if name.startswith(f"{lesson}-") and code != source]
    assert [names for names in others if names.needed & Names.of(source).defined] == []


@pytest.mark.parametrize(("best", "expected"), [("cuda", torch.device("cuda")), ("mps", None), ("cpu", None)])
def test_only_a_cuda_device_counts_as_a_gpu(best, expected, monkeypatch):
    monkeypatch.setattr(demo, "pick_device", lambda: torch.device(best))
    assert demo.gpu() == expected


def test_the_card_that_a_demo_gets_is_the_one_that_timers_wait_for(monkeypatch):
    current = []
    monkeypatch.setattr(demo, "pick_device", lambda: torch.device("cuda:1"))
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    assert [demo.gpu()] == current


def test_no_demo_gets_a_gpu_by_default_unless_it_only_prints_a_reply():
    sources = CELLS | {"suspect.py": Path(suspect.__file__).read_text(encoding="utf-8")}
    call = re.compile(r"= (?:demo|helpers)\.load\w*(?<!_model)\([^)]*\)|quantize_gptq\([^)]*\)")
    unpinned = [name for name, code in sources.items() for found in call.findall(code) if "device=" not in found]
    assert unpinned == ["07-with-helpers", "08-with-helpers"]
