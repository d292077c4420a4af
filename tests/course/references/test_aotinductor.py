from functools import partial

import pytest
import torch
from packaging.version import Version

from helpers.course.checks.aotinductor import cases, reference
from helpers.course.checks.aotinductor.cases import SLOTS
from helpers.course.generate_shell import GenerateShell
from helpers.course.static_cache import StepModule, empty_cache


@pytest.mark.slow
def test_an_exported_step_gives_transformers_tokens_by_both_routes():
    model, manifest = cases._decoder().model, cases._manifest()
    cache = empty_cache(manifest["cache_shape"])
    program = cases._export(StepModule(reference.run_step, cases._decoder()), *reference.describe_inputs(cache, SLOTS))
    shell = GenerateShell(model.config, partial(reference.forward_for_generate, program, manifest, cache, []))
    for prompt in ([3, 7], [5], [4, 1, 9, 2, 8, 8, 6]):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=5)
        assert reference.generate_from(program, manifest, prompt, 5, set()) == expected[0, len(prompt) :].tolist()
        assert torch.equal(shell.generate(torch.tensor([prompt]), max_new_tokens=5), expected)


@pytest.mark.parametrize("version", ["2.13.0", "2.13.0+cu130", "2.13.1+cpu", "2.13.0rc1"])
def test_releases_are_compared_as_packaging_compares_them(version):
    refused = reference.mismatches(cases._built_on("2.13.0+cpu"), cases._machine(version))
    assert bool(refused) == (Version(version).public != "2.13.0")
