"""Prompts outlive their requests on the transformers backend, and never outlive a change to the model."""

from unittest import mock

import pytest
import torch
from accelerate import cpu_offload

import helpers
from helpers.backends.hf.backend import TransformersBackend
from helpers.course.checks.props import recording
from tests.backends.hf_models import build, next_logits, reply_without_a_cache, run
from tests.backends.support import random_tokens
from tests.support import tiny_lm

PROMPT = random_tokens(100)


def num_reusable(backend, prompt):
    return backend.new_cache().reuse_prefix(0, prompt)


def test_a_second_request_computes_only_what_follows_the_shared_start():
    model, start = build("llama", max_position_embeddings=1024), random_tokens(500)
    backend = TransformersBackend(model)
    run(backend, [[*start, 1, 1], PROMPT])
    with recording(model) as fed:
        requests = run(backend, [[*start, 2, 2, 2], [*start, 3, 3, 3], random_tokens(300, seed=1)])
    assert fed == [(1, 300), (2, 3), (3, 1), (3, 1), (3, 1)]
    assert [request.num_reused for request in requests] == [500, 500, 0]
    assert all(request.reply == reply_without_a_cache(model, request.prompt) for request in requests)


@pytest.mark.parametrize("name", ["gemma3_text", "phi3", "qwen3_5_text", "falcon_h1"])
def test_sequences_on_a_kept_prefix_share_a_batch_with_new_ones(name):
    model = build(name)
    backend = TransformersBackend(model)
    run(backend, [PROMPT])
    for _ in range(2):  # The first round must leave the kept prefix as it was.
        requests = run(backend, [[*PROMPT, 1, 2, 3], PROMPT[:95], [4, 5, 6, 7]], 2)
        assert all(request.reply == reply_without_a_cache(model, request.prompt, 2) for request in requests)
        assert [request.num_reused > 64 for request in requests] == [True, True, False]


def test_a_prefix_is_not_reused_under_other_longrope_frequencies():
    rope = build("phi3").config.rope_parameters | {"original_max_position_embeddings": 90}
    model = build("phi3", rope_parameters=rope, original_max_position_embeddings=90)
    backend = TransformersBackend(model)
    for prompt in (PROMPT[:80], PROMPT):
        (request,) = run(backend, [prompt])
        assert (request.num_reused, request.reply) == (0, reply_without_a_cache(model, prompt))


def test_the_least_recently_used_prefix_goes_first():
    backend = TransformersBackend(build("llama"))
    backend.prefix_tokens = 250
    first, second, third = (random_tokens(100, seed) for seed in range(3))
    for prompt in (first, second, first, third):
        run(backend, [prompt])
    assert [num_reusable(backend, prompt) for prompt in (first, second, third)] == [99, 0, 99]
    backend.prefix_tokens = 70
    run(backend, [second])
    assert [num_reusable(backend, prompt) for prompt in (first, second, third)] == [0, 70, 0]
    with pytest.raises(helpers.UsageError, match="prefix_tokens"):
        backend.prefix_tokens = -1


def test_prefixes_can_be_dropped_or_not_kept():
    backend = TransformersBackend(build("llama"))
    for keep_prefix, expected in [(False, 0), (True, 99)]:
        cache = backend.new_cache()
        backend.forward(cache, {0: PROMPT})
        cache.free(0, keep_prefix)
        assert (cache.nbytes(), num_reusable(backend, PROMPT)) == (0, expected)
    backend.forget_prefixes()
    assert num_reusable(backend, PROMPT) == 0
    backend.prefix_tokens = 0
    run(backend, [PROMPT])
    assert num_reusable(backend, PROMPT) == 0


def test_running_out_of_memory_releases_the_prefixes():
    backend = TransformersBackend(build("llama"))
    run(backend, [PROMPT])
    backend.model.register_forward_pre_hook(mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        backend.forward(backend.new_cache(), {0: [1]})
    assert num_reusable(backend, PROMPT) == 0


def first_layer(model):
    return model.get_decoder().layers[0]


def train(model):
    ids = torch.tensor([PROMPT])
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def swap_embeddings(model):
    table = model.get_input_embeddings().weight.data
    table[[1, 2]] = table[[2, 1]]


def steer(model, strength):
    first_layer(model).mlp.register_forward_hook(lambda _, __, output: output + strength[0])


CHANGES = {
    "training": train,
    "an edit through data": lambda model: first_layer(model).mlp.down_proj.weight.data[3, 5].add_(2),
    "a sign": lambda model: first_layer(model).mlp.down_proj.weight.data[:, 1].neg_(),
    "swapped rows": swap_embeddings,
    "a buffer": lambda model: model.get_decoder().rotary_emb.inv_freq.data.mul_(2),
    "an attribute": lambda model: setattr(first_layer(model).self_attn, "scaling", 1.0),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "a module": lambda model: setattr(first_layer(model).mlp, "act_fn", torch.nn.Tanh()),
    "a hook": lambda model: steer(model, [1.0]),
    "the dtype": lambda model: model.double(),
}


def assert_fresh_after(change, model):
    backend = TransformersBackend(model)
    run(backend, [PROMPT])
    before = next_logits(model, PROMPT).float()
    change(model)
    cache = backend.new_cache()
    logits = backend.forward(cache, {0: PROMPT[cache.reuse_prefix(0, PROMPT) :]})[0, 0]
    assert cache.num_reused(0) == 0 and not torch.equal(logits, before)
    torch.testing.assert_close(logits, next_logits(model, PROMPT).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_drops_its_prefixes(change):
    assert_fresh_after(CHANGES[change], build("llama"))


def test_a_model_with_a_hook_that_reads_a_variable_keeps_no_prefixes():
    model, strength = build("llama"), [0.0]
    steer(model, strength)
    assert_fresh_after(lambda _: strength.insert(0, 1.0), model)


@pytest.mark.parametrize(
    "change", [lambda model: model.set_adapter("other"), lambda model: model.base_model.disable_adapter_layers()]
)
def test_switching_adapters_drops_the_prefixes(change):
    import peft

    settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(build("llama"), settings)
    model.add_adapter("other", settings)
    assert_fresh_after(change, model.eval())


def test_what_was_computed_while_the_model_was_changed_is_not_reused():
    model = build("llama")
    backend, weight = TransformersBackend(model), first_layer(model).mlp.down_proj.weight.data
    cache = backend.new_cache()
    backend.forward(cache, {0: PROMPT})
    weight.neg_()
    backend.forward(cache, {0: [1]})
    weight.neg_()
    cache.free(0)
    assert run(backend, [[*PROMPT, 1, 2]])[0].num_reused == len(PROMPT)


def test_a_chat_starts_again_after_the_model_was_trained():
    lm = tiny_lm()
    chat = lm.chat()
    chat.send("Hi", 3)
    assert chat.send("Who are you?", 3).cached_tokens > 0
    train(lm.as_transformers())
    assert chat.send("Thanks", 3).cached_tokens == 0


def test_a_model_with_offloaded_weights_keeps_no_prefixes_but_a_chat_keeps_its_cache():
    lm = tiny_lm()
    cpu_offload(first_layer(lm.as_transformers()), torch.device("cpu"))
    assert [lm.generate(["z" * 100], 1)[0].cached_tokens for _ in range(2)] == [0, 0]
    chat = lm.chat()
    assert [chat.send("Hi", 1).cached_tokens > 0 for _ in range(2)] == [False, True]
