import platform
import sys
from pathlib import Path
from uuid import uuid4

import pytest
import torch
from safetensors.torch import load_file

import helpers
from tests.released import format_1, packages
from tests.released.support import read_json, unpack, write_json


@pytest.fixture
def package(release, tmp_path, monkeypatch):
    """The stored package as if it had been exported on this machine, with zeros for its machine code."""
    folder = unpack(release / "package.zip", tmp_path / "package")
    manifest = read_json(folder / "manifest.json")
    manifest["machine"] |= {
        "torch_version": torch.__version__.partition("+")[0],
        "platform": f"{sys.platform}-{platform.machine()}",
        "cpu_features": [],
    }
    library = f"decodelab_{uuid4().hex}.so"  # Its ops stay registered, and must not hide those of a real build.
    manifest["files"][library] = manifest["files"].pop(manifest["native_library"])
    manifest["native_library"] = library
    write_json(folder / "manifest.json", manifest)
    for name in ("step.pt2", library):
        (folder / name).write_bytes(bytes(manifest["files"][name]))

    def load_library(path):
        assert Path(path) == folder / library
        for schema in read_json(release / "package.json")["native_ops"]:
            name, bracket, rest = schema.partition("(")
            torch.library.define(f"{Path(path).stem}::{name}", bracket + rest)

    monkeypatch.setattr(torch.ops, "load_library", load_library)
    return folder


def load(package, steps):
    with packages.loader_replaced(packages.watched(format_1.CompiledStep, steps)):
        return helpers.load(package)


def recorded_steps(release):
    tensors = dict(sorted(load_file(release / "package-steps.safetensors").items()))
    return [
        {
            "inputs": [tensor for name, tensor in tensors.items() if name.startswith(f"{number}.input.")],
            "logits": tensors[f"{number}.logits"],
        }
        for number in range(sum(name.endswith(".logits") for name in tensors))
    ]


def meaning(step, layers):
    """A step of one row, without what the runtime is free to choose: the pool's size, and the blocks' numbers."""
    _, pools, batch = format_1.split(step["inputs"], layers)
    cached = [format_1.history(pool, batch["tables"][0], int(batch["positions"][0])) for pool in pools]
    return batch | {"slots": batch["slots"] % 16, "tables": len(batch["tables"]), "cached": cached}


def test_the_stand_in_answers_as_the_compiled_step_did(release, package):
    torch.ops.load_library(package / read_json(package / "manifest.json")["native_library"])
    stand_in = format_1.CompiledStep(package / "step.pt2")
    for step in recorded_steps(release):
        (logits,) = stand_in.run([*stand_in.weights.values(), *step["inputs"]])
        torch.testing.assert_close(logits, step["logits"], rtol=0, atol=1e-3)


def test_a_package_is_fed_what_its_release_fed_it(release, package):
    steps = []
    load(package, steps).generate(**read_json(release / "package.json")["calls"]["one prompt"]["arguments"])
    layers = len(read_json(package / "manifest.json")["shape"]["windows"])
    for today, recorded in zip(steps, recorded_steps(release), strict=True):
        torch.testing.assert_close(meaning(today, layers), meaning(recorded, layers), rtol=0, atol=1e-3)


def test_a_package_gives_the_same_replies(release, package):
    lm = load(package, [])
    for name, call in read_json(release / "package.json")["calls"].items():
        assert packages.token_ids(lm, call["arguments"]) == call["token_ids"], name
