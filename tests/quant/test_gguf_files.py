"""Finding a GGUF file, and refusing one that is damaged or would give a wrong model."""

import shutil

import gguf
import numpy as np
import pytest

import helpers
from helpers.jobs.fingerprints import fingerprint
from helpers.loading.checkpoint import Checkpoint
from tests.quant.gguf_support import MODELS, VOCABULARIES, assert_logits, rewrite
from tests.support import save_tiny

LLAMA = MODELS / "llama.gguf"


def refusal(path, **options):
    with pytest.raises(helpers.UsageError) as caught:
        helpers.load(path, **options)
    return str(caught.value)


def test_a_folder_with_one_model_needs_no_file_name(tmp_path):
    shutil.copy(LLAMA, tmp_path)
    for name in ("mmproj-F16.gguf", "imatrix_maker.gguf", "config.json"):
        (tmp_path / name).write_text("{}")
    assert_logits(helpers.load(tmp_path), "llama/original")
    shutil.copy(MODELS / "llama-Q4_0.gguf", tmp_path)
    assert f"llama-Q4_0.gguf, llama.gguf; choose one, as in {tmp_path / 'llama-Q4_0.gguf'}" in refusal(tmp_path)
    assert "has no lama.gguf; pass one of its files: llama-Q4_0.gguf, llama.gguf" in refusal(tmp_path / "lama.gguf")
    assert "is a file, and only a model on the Hub" in refusal(LLAMA, revision="main")


def test_a_wrong_path_is_not_blamed_on_being_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "check the path" in refusal(tmp_path / "no folder" / "model.gguf")


def test_safetensors_come_before_a_gguf_file_beside_them(tmp_path):
    before = fingerprint(save_tiny(tmp_path))
    shutil.copy(LLAMA, tmp_path)
    assert Checkpoint.find(tmp_path).gguf is None and fingerprint(tmp_path) == before


def test_a_job_knows_a_file_by_its_contents(tmp_path):
    copy = shutil.copy(LLAMA, tmp_path)
    assert fingerprint(copy) == fingerprint(tmp_path) == fingerprint(LLAMA)
    shutil.copy(MODELS / "qwen2.gguf", copy)
    assert fingerprint(copy) != fingerprint(LLAMA)


def test_a_split_model_loads_from_any_part_and_needs_them_all(tmp_path):
    folder = shutil.copytree(MODELS / "split", tmp_path / "split")
    first, second, _ = sorted(folder.iterdir())
    for path in (folder, second):
        assert_logits(helpers.load(path), "qwen3/original")
    renamed = second.rename(tmp_path / "renamed.gguf")
    assert f"lacks {second.name}" in refusal(first)
    assert "one of 3 parts" in refusal(renamed)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-100], "is cut short: it has"),
        (lambda data: data[:1000], "ends inside its header"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "ends inside its header"),
        (lambda data: b"", "doesn't start as a GGUF file"),
        (lambda data: b"<html>Sign in</html>", "doesn't start as a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"GGUF\x01" + data[5:], "version 1 of GGUF"),
        (lambda data: b"GGUF\0\0\0\x03" + data[8:], "big-endian"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, words):
    (tmp_path / "model.gguf").write_bytes(change(LLAMA.read_bytes()))
    assert words in refusal(tmp_path)


def test_an_unknown_type_is_refused(tmp_path):
    file = shutil.copy(LLAMA, tmp_path)
    reader = gguf.GGUFReader(file, "r+")
    name, type_id = reader.tensors[0].name, reader.tensors[0].field.parts[4]
    type_id[0] = 200
    reader.data.flush()
    assert f"{name} of llama.gguf has ggml's type 200" in refusal(file)


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"general.architecture": "qwen3moe"}, "the qwen3moe architecture"),
        ({"general.type": "adapter"}, "a LoRA adapter"),
        ({"general.type": "imatrix"}, "an importance matrix"),
        ({"general.architecture": "clip", "general.type": None}, "(mmproj)"),
        ({"llama.expert_count": 8}, "llama.expert_count = 8"),
        ({"llama.attention.scale": 0.5}, "llama.attention.scale = 0.5"),
        ({"llama.attention.causal": False}, "llama.attention.causal = False"),
        ({"llama.attention.head_count_kv": [2, 1]}, "head_count_kv = [2, 1]"),
        ({"llama.rope.dimension_count": 8}, "dimension_count = 8"),
        ({"llama.rope.scaling.type": "dynamic"}, "'dynamic'"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "attn_factor = 2.0"),
        ({"llama.rope.scaling.type": "longrope"}, "lacks rope_factors_short.weight"),
        ({"prism.hadamard.version": 1}, "has prism.hadamard.version"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": 1}, "holds blk.1."),
        ({"llama.feed_forward_length": 32}, "has shape [64, 32], but the file's metadata calls for [32, 32]"),
    ],
)
def test_metadata_that_would_give_a_wrong_model_is_refused(tmp_path, metadata, words):
    assert words in refusal(rewrite(LLAMA, tmp_path / "model.gguf", metadata))


@pytest.mark.filterwarnings("ignore:.*are dequantized")
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"blk.1.attn_k.bias": None}, "lacks the tensor blk.1.attn_k.bias"),
        ({"output.bias": np.ones(96, np.float32)}, "holds output.bias"),
        ({"output_norm.weight": np.ones(32, np.int32)}, "has the type I32"),
        ({"rope_freqs.weight": np.ones(8, np.float32)}, "llama.rope.scaling.factor = 2.0"),
    ],
)
def test_tensors_that_would_give_a_wrong_model_are_refused(tmp_path, tensors, words, fast):
    assert words in refusal(rewrite(LLAMA, tmp_path / "model.gguf", tensors=tensors), fast=fast)


def test_a_vocabulary_alone_is_no_model():
    assert "lacks the tensor token_embd.weight" in refusal(VOCABULARIES / "llama.gguf")
