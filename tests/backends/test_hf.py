"""The transformers backend against transformers itself, on each kind of model that it runs."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForImageTextToText

import helpers
from helpers.backends.hf import passes
from helpers.backends.hf.backend import TransformersBackend
from helpers.course.checks.props import recording
from helpers.course.tiny import llama3_tokenizer, tiny_model
from helpers.decoding.drafts import ModelDrafter
from helpers.decoding.speculative import Draft
from helpers.loading.limits import context_length
from tests.backends.hf_models import (
    SMALL,
    WITH_STATES,
    WITHOUT_STATES,
    build,
    next_logits,
    reply_without_a_cache,
    run,
)
from tests.backends.support import random_tokens

EVERY_MODEL = [*WITH_STATES, *WITHOUT_STATES]


@pytest.fixture
def short_passes(monkeypatch):
    monkeypatch.setattr(passes, "MAX_PASS_TOKENS", 8)
    monkeypatch.setattr(passes, "CHECKPOINT_MARGIN", 2)


def assert_next(logits, model, tokens):
    torch.testing.assert_close(logits, next_logits(model, tokens), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", WITH_STATES)
def test_a_model_with_states_gives_the_tokens_of_transformers_generate(name):
    model, prompts = build(name), [random_tokens(length, seed=length) for length in (12, 9, 2)]
    for request in run(TransformersBackend(model), prompts, 6):
        ids = torch.tensor([request.prompt])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, do_sample=False)
        assert request.tokens == expected[0].tolist()


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_neighbours_of_other_lengths_do_not_move_the_logits(name):
    model = build(name)
    backend = TransformersBackend(model)
    cache = backend.new_cache()
    held = {sequence: random_tokens(length, sequence) for sequence, length in enumerate((10, 20, 1, 15, 10))}
    feeds = held
    for step in range(4):
        for sequence, logits in zip(feeds, backend.forward(cache, feeds), strict=True):
            assert_next(logits[0], model, held[sequence])
        if step == 1:
            cache.free(1)
            del held[1]
        feeds = {sequence: [sequence + step] for sequence in held}
        held = {sequence: held[sequence] + feeds[sequence] for sequence in held}


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba", "llama4_text", "mpt"])
def test_sequences_of_unequal_lengths_decode_in_one_pass(name):
    model = build(name)
    with recording(model) as fed:
        run(TransformersBackend(model), [random_tokens(length) for length in (7, 5, 2)], 3)
    assert fed[-2:] == [(3, 1), (3, 1)]


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_chunks_and_crops_equal_runs_without_a_cache(name, short_passes):
    model = build(name)
    backend = TransformersBackend(model)
    cache, tokens = backend.new_cache(), random_tokens(30)
    for keep, length in [(0, 15), (15, 16), (16, 17), (14, 18), (17, 18), (9, 10), (10, 30), (29, 30)]:
        feed = tokens[cache.crop(0, keep) : length]
        assert_next(backend.forward(cache, {0: feed})[0, 0], model, tokens[:length])
    every_position = backend.forward(backend.new_cache(), {0: tokens}, last=20)[0]
    torch.testing.assert_close(every_position, model(torch.tensor([tokens])).logits[0, -20:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [*WITH_STATES, "llama"])
def test_a_pass_that_was_interrupted_leaves_no_trace(name, short_passes):
    model, tokens = build(name), random_tokens(24)
    backend = TransformersBackend(model)
    cache, countdown = backend.new_cache(), count(start=1)

    def interrupt(*_):
        if not next(countdown):
            raise KeyboardInterrupt

    body = model.base_model
    (getattr(body, "layers", None) or body.blocks)[1].register_forward_pre_hook(interrupt)
    backend.forward(cache, {0: tokens[:10]})
    for start, end in [(10, 11), (11, 24)]:
        countdown = count(start=0)
        with pytest.raises(KeyboardInterrupt):
            backend.forward(cache, {0: random_tokens(end - start, seed=1)})
        feed = tokens[cache.reuse_prefix(0, tokens[:end]) : end]
        assert_next(backend.forward(cache, {0: feed})[0, 0], model, tokens[:end])


class HalfRightDrafter:
    def __init__(self, tokens):
        self.tokens = tokens

    def propose(self, request, max_length, sampler):
        right = self.tokens[len(request.tokens)]
        return Draft([right, 49, 49][:max_length])


@pytest.mark.parametrize("name", WITH_STATES)
def test_drafts_do_not_change_the_reply_of_a_model_with_states(name, short_passes):
    model, prompt = build(name), random_tokens(9)
    expected = prompt + reply_without_a_cache(model, prompt, 8)
    for drafter in [HalfRightDrafter(expected), ModelDrafter(TransformersBackend(build(name, seed=1)), 50)]:
        assert run(TransformersBackend(model), [prompt], 8, drafter)[0].tokens == expected


def test_a_wrong_draft_does_not_make_a_model_with_states_start_again():
    model, prompt = build("lfm2"), random_tokens(150)
    expected = run(TransformersBackend(model), [prompt], 60)[0].tokens
    with recording(model) as fed:
        assert run(TransformersBackend(model), [prompt], 60, HalfRightDrafter(expected))[0].tokens == expected
    assert max(width for _, width in fed[1:]) < 40


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "granitemoehybrid", "falcon_h1", "mamba", "jamba"])
def test_a_chat_on_a_model_with_states_equals_fresh_runs(name):
    tokenizer = llama3_tokenizer()
    lm = helpers.LanguageModel(build(name, len(tokenizer)), tokenizer)
    chat = lm.chat("Be brief, and answer like a pirate. " * 3)
    replies = [chat.send("Hi", 3), chat.send("Who are you?", 3)]
    chat.messages[1]["content"] = "Hello there"
    replies.append(chat.send("Thanks", 3))
    assert replies[2] == lm.generate([chat.messages[:-1]], 3)[0]
    chat.messages[1]["content"] = "Hi"
    assert replies[:2] == lm.generate([chat.messages[:2], chat.messages[:4]], 3)
    assert (replies[1].cached_tokens > 0) == (name not in ("mamba", "jamba"))


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.nbytes = max([self.nbytes, *sizes])
        return result


def test_the_largest_tensor_of_a_prefill_grows_in_line_with_the_prompts(monkeypatch):
    monkeypatch.setattr(passes, "MAX_PASS_TOKENS", 100)
    backend = TransformersBackend(build("llama", max_position_embeddings=2048, attn_implementation="eager"))
    sizes = []
    for length in (100, 1000):
        with LargestTensor() as largest:
            run(backend, [random_tokens(length - seed, seed) for seed in range(3)], 2)
        sizes.append(largest.nbytes)
    assert sizes[1] <= 10 * sizes[0]


@pytest.mark.parametrize("name", ["phi3", "recurrent_gemma", "llama"])
def test_threads_share_a_model_that_changes_itself_in_a_pass(name):
    model = build(name, attention_dropout=0.5)
    prompts = [random_tokens(length, length) for length in (4, 70, 6, 80) * 3]
    expected = [reply_without_a_cache(model, prompt) for prompt in prompts[:4]] * 3
    backends = [TransformersBackend(model.train()), TransformersBackend(model)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda index: run(backends[index % 3 > 0], [prompts[index]])[0].reply, range(12)))
    finally:
        sys.setswitchinterval(interval)
    assert replies == expected
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("name", "text", "vision"),
    [
        ("mistral3", {"model_type": "mistral"}, {"model_type": "pixtral", "head_dim": 8}),
        ("gemma3", WITHOUT_STATES["gemma3_text"], {}),
        ("qwen3_5", WITH_STATES["qwen3_5_text"], {"depth": 1, "num_heads": 4, "out_hidden_size": 32}),
    ],
)
def test_a_multimodal_model_runs_as_text(name, text, vision):
    size = SMALL | {"vocab_size": 50, "num_hidden_layers": 2, "initializer_range": 0.3}
    config = AutoConfig.for_model(name, text_config=size | text, vision_config=size | vision, tie_word_embeddings=False)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    for request in run(TransformersBackend(model), [random_tokens(12), random_tokens(3)]):
        assert request.reply == reply_without_a_cache(model, request.prompt)


def with_lora(model):
    import peft

    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    torch.manual_seed(0)
    return peft.get_peft_model(model, settings).eval()


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("lfm2", with_lora),
        ("llama", torch.nn.DataParallel),
        pytest.param("llama", lambda model: torch.compile(model, backend="eager"), marks=pytest.mark.slow),
    ],
)
def test_a_wrapped_model_runs_and_reuses_its_prompts(name, wrap):
    model, prompt = build(name), random_tokens(90)
    backend = TransformersBackend(wrap(model))
    first, second = run(backend, [prompt], 2) + run(backend, [prompt], 2)
    assert first.reply == second.reply == reply_without_a_cache(model, prompt, 2)
    assert second.num_reused > 64


def test_a_backend_can_be_copied():
    backend, prompt = TransformersBackend(build("llama")), random_tokens(70)
    assert run(backend, [prompt])[0].reply == run(copy.deepcopy(backend), [prompt])[0].reply


def test_models_that_would_give_wrong_answers_are_refused():
    import peft

    alora = peft.LoraConfig(target_modules=["q_proj"], alora_invocation_tokens=[10, 11], task_type="CAUSAL_LM")
    learned_prompt = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    for model, cause in [
        (peft.get_peft_model(tiny_model(), alora), "aLoRA"),
        (peft.get_peft_model(tiny_model(), learned_prompt), "learned prompt"),
        (tiny_model().base_model, "not a decoder-only language model"),
    ]:
        with pytest.raises(helpers.UsageError, match=cause):
            TransformersBackend(model)


YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 32}
DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 10000.0}


@pytest.mark.parametrize(
    ("name", "stated", "rope", "expected"),
    [
        ("qwen2", 32, YARN, 128),
        ("qwen3", 40, YARN, 128),
        ("qwen2", 128, YARN, 128),
        ("gemma3_text", 32, {"full_attention": YARN, "sliding_attention": DEFAULT_ROPE}, 128),
        ("llama", 32, DEFAULT_ROPE | {"rope_type": "dynamic", "factor": 4.0}, 32),
    ],
)
def test_yarn_extends_the_context(name, stated, rope, expected):
    config = AutoConfig.for_model(name, max_position_embeddings=stated, rope_parameters=copy.deepcopy(rope))
    assert context_length(config) == expected


def test_mpts_context_is_found_under_its_own_name():
    assert context_length(AutoConfig.for_model("mpt", max_seq_len=64)) == 64
