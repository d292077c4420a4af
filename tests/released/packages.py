"""An exported package without its machine code, and what the release fed that code and got back."""

import sys
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save
from torch._C import _aoti

import helpers
from tests.released.support import files_in, pack, read_json, unpack, write_json

SHARED = "You are a helpful assistant. Be brief, and answer like a pirate. " * 2
CALLS = {
    # The reply crosses into a new block. This call's steps are recorded.
    "one prompt": {"prompts": [" day" * 29], "max_new_tokens": 5},
    # Rows share blocks, join and leave, and outgrow the pool.
    "a batch": {"prompts": [SHARED + "Hi", "Who", SHARED + "Thanks", "Rome."], "max_new_tokens": 40, "batch_size": 3},
    "more than one step takes": {"prompts": [" day" * 600], "max_new_tokens": 3},
    "a draft": {"prompts": ["Monday, Tuesday, " * 4], "max_new_tokens": 24, "draft": "lookup"},
}


def record(release, scratch):
    package = helpers.export(unpack(release / "model.zip", scratch / "model"), scratch / "package", device="cpu")
    library = read_json(package / "manifest.json")["native_library"]
    steps = []
    with loader_replaced(watched(_aoti.AOTIModelPackageLoader, steps)):
        lm = helpers.load(package)
    lm.generate(**CALLS["one prompt"])
    weights = len(load_file(package / "weights.safetensors"))
    tensors = {}
    for number, step in enumerate(steps):  # Without the weights, which are in the package.
        tensors |= {f"{number}.input.{place:02}": tensor for place, tensor in enumerate(step["inputs"][weights:])}
        tensors[f"{number}.logits"] = step["logits"]

    files = {name: data for name, data in files_in(package).items() if name not in ("step.pt2", library)}
    pack(files, release / "package.zip")
    (release / "package-steps.safetensors").write_bytes(save(tensors))
    namespace = library.partition(".")[0]
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith(f"{namespace}::")]
    calls = {name: {"arguments": call, "token_ids": token_ids(lm, call)} for name, call in CALLS.items()}
    native_ops = sorted(schema.partition("::")[2] for schema in schemas)
    write_json(release / "package.json", {"native_ops": native_ops, "calls": calls})


def token_ids(lm, arguments):
    return [" ".join(map(str, completion.token_ids)) for completion in lm.generate(**arguments)]


def watched(loader_class, steps):
    """A loader that also appends each step's inputs and logits to `steps`."""

    class Watched:
        def __init__(self, *arguments):
            self.loader = loader_class(*arguments)

        def run(self, inputs):
            before = [tensor.clone() for tensor in inputs]
            outputs = self.loader.run(inputs)
            steps.append({"inputs": before, "logits": outputs[0].clone()})
            return outputs

    return Watched


@contextmanager
def loader_replaced(replacement):
    """Replace torch's loader, in whichever module of helpers has imported it or imports it meanwhile."""

    def swap(old, new):
        for module in [_aoti, *(module for name, module in sys.modules.items() if name.startswith("helpers."))]:
            if vars(module).get("AOTIModelPackageLoader") is old:
                module.AOTIModelPackageLoader = new

    original = _aoti.AOTIModelPackageLoader
    swap(original, replacement)
    try:
        yield
    finally:
        swap(replacement, original)
