"""That the formats section is fair and adds up. No speed is asserted."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from helpers import UsageError, load
from helpers.bench import contenders, feeding, formats, llama_cpp, quality, report, timing
from helpers.bench.feeding import BackendSession, Steps
from helpers.bench.gguf_files import write_gguf
from helpers.bench.random_models import Sizes, save_random_model
from helpers.bench.subject import Subject
from helpers.bench.timing import Figure
from helpers.cli import app
from helpers.quant.damage import calibration_text
from tests.quant.gguf_support import MODELS

needs_llama_cpp = pytest.mark.skipif(not llama_cpp.is_installed(), reason="llama-cpp-python is not installed")
IDS = list(range(256))
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Large weights make attention sharp, so that a wrong position or row changes the logits."""
    folder = tmp_path_factory.mktemp("model")
    save_random_model(folder, Sizes(256, 64, 128, 2, 4, 2), initializer_range=0.15, rope_parameters=LLAMA_3_ROPE)
    return folder


@pytest.fixture
def subject(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    return Subject(str(folder), torch.device("cpu"), 1, tmp_path, scale=1 / 32)


def started(name, subject):
    contenders.prepare(name, subject)
    return contenders.start(name, subject)


def transformers_logits(folder, rows):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor(rows)).logits


def test_ratios_and_the_share_are_taken_round_by_round():
    figures = [
        Figure("fast", "1 row", "tok/s", [20, 40, 30], "llama.cpp F16"),
        Figure("llama.cpp F16", "1 row", "tok/s", [10, 20, 30]),
        Figure("memory", "read", "GB/s", [10, 20, 30]),
        *(Figure(name, "weights", "MB", [250]) for name in ("fast", "llama.cpp F16")),
        Figure("fast", quality.KL, "nats", [0.125]),
    ]
    row = report.compare(figures, by_round=True)[0]
    assert (row["ratios"], row["share_of_limit"], row["kl"]) == ({"llama.cpp F16": 2}, 0.5, 0.125)


def test_a_peer_gets_its_better_setting_and_not_its_luckiest_samples():
    samples = {("peer", "off"): [1, 9, 2], ("peer", "on"): [3, 4, 3], ("ours", ""): [8, 8, 8]}
    assert timing.best_setting(samples, "peer") == ("on", [3, 4, 3])


@pytest.mark.parametrize(("spinning_naps", "naps"), [(0, 1), (5, 6), (1000, timing.MAX_NAPS)])
def test_a_turn_waits_for_spinning_threads(spinning_naps, naps, monkeypatch):
    slept = []
    clock = SimpleNamespace(sleep=slept.append, process_time=lambda: sum(slept[:spinning_naps]))
    monkeypatch.setattr(timing, "time", clock)
    assert timing.in_turn({"a": lambda: len(slept)}, 1) == {"a": [naps]}


@pytest.mark.parametrize(("steps", "starts"), [(Steps(3, 32, 2), [33, 34]), (Steps(1, 0, 1, width=40), [0])])
def test_every_sample_computes_the_tokens_that_it_counts(steps, starts, subject, monkeypatch):
    backend = subject.load(fast=True).backend
    session = BackendSession(backend)
    run, timed = backend._run, []

    def seconds(feed, rows):
        with monkeypatch.context() as patch:
            patch.setattr(backend, "_run", lambda chunks: timed.extend(chunks) or run(chunks))
            feed(rows)
        return 0.5

    monkeypatch.setattr(feeding, "seconds", seconds)
    steps.fill(session, IDS)
    for _ in range(2):
        timed.clear()
        speed = steps.speed(session, IDS)
        assert speed == sum(len(chunk.tokens) for chunk in timed) / (0.5 * len(starts))
        assert [chunk.start for chunk in timed] == [start for start in starts for _ in range(steps.rows)]
    assert len({tuple(row.tokens) for row in session.cache.sequences.values()}) == steps.rows


def test_the_long_context_fits_the_model_and_can_be_skipped(subject):
    full = replace(subject, scale=1)
    assert formats.workloads(full, 8192)["1 row at 4,000 tokens"][0].context == 4000
    assert max(steps.length for steps, _ in formats.workloads(full, 1024).values()) == 1024
    assert list(formats.workloads(replace(full, long_context=0), 8192))[-1] == "prefill of 512"


def test_kl_is_the_mean_over_every_position(subject, folder):
    reference = quality.Reference(load(folder), max_tokens=400)
    assert len(reference.passages) > 1 and sum(map(len, reference.passages)) == 400
    other = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    other.model.norm.weight *= 1.5
    expected = torch.cat([transformers_logits(folder, [ids])[0] for ids in reference.passages]).log_softmax(-1)
    actual = torch.cat([other(torch.tensor([ids])).logits[0] for ids in reference.passages]).log_softmax(-1)
    kl = torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True).item()
    for fast in (False, True):
        backend = load(other, fast=fast, tokenizer=str(folder)).backend
        assert reference.kl(BackendSession(backend)) == pytest.approx(kl, rel=1e-3)


@pytest.mark.slow
def test_the_passages_are_long_enough_and_share_nothing_with_the_calibration_text():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    passages = quality.passages(tokenizer)
    assert sum(map(len, passages)) >= 2000
    runs = {tokenizer.decode(ids[start : start + 12]) for ids in passages for start in range(len(ids) - 12)}
    assert not [run for run in runs if run in calibration_text()]


def test_the_section_runs_without_llama_cpp(subject, monkeypatch):
    monkeypatch.setattr(llama_cpp, "is_installed", lambda: False)
    monkeypatch.setattr(timing, "MAX_NAPS", 0)
    options = ["--model", subject.model, "--device", "cpu", "--quick", "--repeats", "1", "--context", "800", "--json"]
    options += ["--contender", "fast", "--contender", "fast w4", "--contender", "llama.cpp Q4_0"]
    result = CliRunner().invoke(app, ["bench", "--only", "formats", *options], catch_exceptions=False)
    assert "left out: not installed" in result.stderr
    rows = [row for row in json.loads(result.stdout)["sections"]["formats"] if row["unit"] == "tok/s"]
    quantities = ["1 row", "4 rows", "16 rows", "prefill of 64", "1 row at 100 tokens"]
    assert [row["quantity"] for row in rows if row["contender"] == "fast w4"] == quantities
    assert {(row["contender"], row["kl"] < 1e-6) for row in rows} == {("fast", True), ("fast w4", False)}
    assert {row["ops"] for row in rows} == {"TorchOps", "RoundingOps"}
    with pytest.raises(UsageError, match="add --contender fast"):
        list(formats.measure(subject, ["transformers"]))


def test_a_quantized_model_is_refused(subject):
    with pytest.raises(UsageError, match="already quantized"):
        list(formats.measure(replace(subject, model=str(MODELS / "llama-Q4_0.gguf")), ["fast"]))


@pytest.mark.parametrize("reader", ["ours", pytest.param("llama.cpp", marks=needs_llama_cpp)])
def test_the_peers_file_keeps_biases_and_linear_rope_scaling(reader, tmp_path):
    original = load(MODELS / "llama.gguf", device="cpu")
    assert original.as_transformers().config.attention_bias and original.as_transformers().config.mlp_bias
    write_gguf(original.as_transformers(), file := tmp_path / "peer.gguf")
    if reader == "ours":
        session = BackendSession(load(file, device="cpu", tokenizer=original.tokenizer).backend)
    else:
        session = llama_cpp.LlamaSession(llama_cpp.LlamaModel(file), 1, 50, flash_attention=False)
    expected = BackendSession(original.backend).feed([IDS[:40]], 40)
    torch.testing.assert_close(session.feed([IDS[:40]], 40), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "qwen2"}, "only for Llama"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}}, "yarn RoPE"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "unquantized"),
    ],
)
def test_llama_cpp_is_left_out_where_it_would_get_another_model(settings, reason, subject, tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp, "is_installed", lambda: True)
    save_random_model(tmp_path / "other", Sizes(256, 64, 128, 1, 4, 2), **settings)
    with pytest.raises(UsageError, match=reason):
        contenders.prepare("llama.cpp F16", replace(subject, model=str(tmp_path / "other")))


@needs_llama_cpp
@pytest.mark.parametrize("setting", ["plain attention", "flash attention"])
def test_llama_cpp_computes_the_same_batch_after_a_copy_and_a_rewind(setting, subject, folder):
    open_session = started("llama.cpp F16", subject).sessions[setting]
    rows = torch.randint(256, (3, 41), generator=torch.Generator().manual_seed(0)).tolist()
    expected = transformers_logits(folder, rows)
    first, second = open_session(3, 50), open_session(3, 50)
    torch.testing.assert_close(first.feed([row[:40] for row in rows], 40), expected[:, :40], atol=0.05, rtol=0)
    second.copy_from(first)
    second.feed([[1, 2, 3]] * 3)
    second.rewind(40)
    torch.testing.assert_close(second.feed([row[40:] for row in rows]), expected[:, 40:], atol=0.05, rtol=0)


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_races_in_each_format_at_its_own_size(subject):
    figures = list(formats.measure(subject, ["fast", *contenders.LLAMA_CPP]))
    rows = {(row["contender"], row["quantity"]): row for row in report.compare(figures, by_round=True)}
    sizes = [rows[name, "weights"]["median"] for name in contenders.LLAMA_CPP]
    assert sizes == sorted(set(sizes), reverse=True)
    assert sizes[0] == pytest.approx(rows["fast", "weights"]["median"] / 2, rel=0.01)  # torch's ops hold fp32.
    kls = [rows[name, "16 rows"]["kl"] for name in contenders.LLAMA_CPP]
    assert kls == sorted(set(kls)) and kls[0] < 1e-4
    assert list(rows["fast", "16 rows"]["ratios"]) == ["llama.cpp F16"]
