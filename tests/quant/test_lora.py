import pytest
import torch
from transformers import AutoModelForCausalLM

import helpers
from helpers.course.tiny import llama3_tokenizer, plain_tokenizer
from helpers.quant.damage import mean_kl
from helpers.quant.dense import dequantize_model
from helpers.quant.lora import import_peft
from helpers.text.templates import Template
from tests.quant.support import WIDE, editing, logits, save_adapter
from tests.support import save_tiny, solo_generate, user

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
NEW_TOKEN = len(llama3_tokenizer())


def load(*args, **options):
    return helpers.load(*args, device="cpu", **options)


def fine_tune(tmp_path, quant=None, architecture="llama", model=None, **settings):
    """Return a base's folder, an adapter's, and the logits that PEFT gave before the adapter was saved."""
    base = save_tiny(tmp_path / "base", architecture, **model or {})
    tuned = save_adapter(load(base, quant=quant).as_transformers(), tmp_path / "adapter", **settings)
    return base, tmp_path / "adapter", logits(tuned)


def assert_same(model, expected):
    torch.testing.assert_close(logits(model), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("quant", [None, "nf4", "int8"])
def test_an_adapter_loads_on_its_base_or_alone(quant, tmp_path):
    base, adapter, expected = fine_tune(tmp_path, quant)
    assert mean_kl(expected, logits(load(base, quant=quant).as_transformers())) > 1e-3
    assert_same(load(base, quant=quant, adapter=adapter).as_transformers(), expected)
    assert_same(load(adapter, quant=quant).as_transformers(), expected)


def test_our_merge_keeps_what_pefts_rounds_away(tmp_path):
    base, adapter, expected = fine_tune(tmp_path, "nf4", model=WIDE, strength=0.005)
    lm = load(adapter, quant="nf4")
    lm.generate(["A forward pass comes first"], 2)
    assert_same(helpers.merge_adapter(lm, tmp_path / "merged"), expected)
    assert_same(lm.as_transformers(), expected)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), expected)
    assert_same(load(tmp_path / "merged").as_transformers(), expected)

    untuned, naive = logits(load(base, quant="nf4").as_transformers()), logits(lm.as_transformers().merge_and_unload())
    assert mean_kl(expected, naive) > 0.5 * mean_kl(expected, untuned) > 1e-5


TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("architecture", "model", "settings"),
    [
        ("gpt2", TIED, {}),
        ("llama", WIDE, {"use_dora": True, "use_rslora": True}),
        ("llama", {}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 32}, "lora_dropout": 0.3}),
        ("qwen2", {}, {"bias": "all"}),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
    ],
)
def test_merges_of_other_kinds_survive_saving(architecture, model, settings, tmp_path):
    _, adapter, expected = fine_tune(tmp_path, "nf4", architecture, model, **settings)
    helpers.merge_adapter(adapter, tmp_path / "merged", quant="nf4", device="cpu")
    assert_same(load(tmp_path / "merged").as_transformers(), expected)


def test_an_adapter_runs_and_merges_over_gptq(tmp_path):
    base, adapter, _ = fine_tune(tmp_path)
    packed = helpers.quantize_gptq(base, tmp_path / "gptq", calibration="Hello there", progress=False)
    dense = dequantize_model(helpers.load_gptq(packed, device="cpu"))
    expected = logits(import_peft().PeftModel.from_pretrained(dense, adapter))
    assert_same(load(packed, adapter=adapter).as_transformers(), expected)
    assert_same(helpers.merge_adapter(packed, adapter=adapter, device="cpu"), expected)


def test_a_fine_tune_may_add_a_token(tmp_path):
    lm = load(save_tiny(tmp_path / "base"))
    lm.tokenizer.add_special_tokens({"pad_token": "<pad>"})
    lm.as_transformers().resize_token_embeddings(len(lm.tokenizer), mean_resizing=False)
    expected = logits(save_adapter(lm.as_transformers(), tmp_path / "adapter"))
    lm.tokenizer.save_pretrained(tmp_path / "adapter")
    tuned = load(tmp_path / "adapter")
    assert tuned.tokenizer.pad_token == "<pad>"
    assert_same(tuned.as_transformers(), expected)


def test_a_falcon_in_nf4_with_an_adapter_chats_from_its_cache(tmp_path):
    _, adapter, _ = fine_tune(tmp_path, "nf4", "falcon", {"tokenizer": plain_tokenizer(), **WIDE})
    lm = load(adapter, quant="nf4")
    model, template = lm.as_transformers(), Template(lm.tokenizer, "user-bot")
    assert model.transformer.h[0].self_attention.query_key_value.base_layer.weight.dtype == torch.uint8
    chat, previous = lm.chat(template="user-bot"), 0
    for question in ("Hello there.", "What is the capital of France?", "Thanks, and the capital of Italy?"):
        prompt = [*chat.messages, user(question)]
        # PEFT's first generate() sets an attribute of the model, which would make a chat drop its cache.
        expected = solo_generate(model, template.encode(prompt), 5, template.end_ids)
        reply = chat.send(question, 5)
        assert list(reply.token_ids) == expected
        assert reply.cached_tokens >= previous
        previous = reply.prompt_tokens
    assert "".join(lm.stream(prompt, 5, template="user-bot")) == reply.text
    assert lm.generate([[user("Hi")], prompt], 5, template="user-bot")[1].text == reply.text


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    base, adapter, _ = fine_tune(tmp_path)
    others = [("gpt2", {}), ("llama", WIDE), ("llama", {"num_hidden_layers": 1})]
    for index, (architecture, model) in enumerate(others):
        with pytest.raises(helpers.UsageError, match=f"The adapter .* on {base}"):
            load(save_tiny(tmp_path / str(index), architecture, **model), adapter=adapter)
    with editing(adapter / "adapter_model.safetensors") as tensors:
        tensors.popitem()
    with pytest.raises(helpers.UsageError, match="don't both have"):
        load(adapter)


def test_mistaken_adapter_arguments_name_their_cure(tmp_path):
    base, adapter, _ = fine_tune(tmp_path)
    with pytest.raises(helpers.UsageError, match=r"lacks adapter_config\.json"):
        load(base, adapter=base)
    with pytest.raises(helpers.UsageError, match="itself an adapter"):
        load(adapter, adapter=adapter)
    with pytest.raises(helpers.UsageError, match="no adapter to merge"):
        helpers.merge_adapter(load(base))
    with pytest.raises(helpers.UsageError, match="is not an adapter"):
        helpers.merge_adapter(base)
    base.rename(tmp_path / "moved")
    with pytest.raises(helpers.UsageError, match=r"The base of the adapter .* adapter="):
        load(adapter)


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (False, {}),
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {"modules_to_save": ["lm_head"]}),
        (True, {"target_modules": ["lm_head"]}),
        (True, {"trainable_token_indices": [NEW_TOKEN]}),
    ],
)
def test_each_way_of_training_an_added_token_loads_and_merges(tied, settings, tmp_path):
    model = load(save_tiny(tmp_path / "base", tie_word_embeddings=tied)).as_transformers()
    model.resize_token_embeddings(NEW_TOKEN + 1, mean_resizing=False)
    ids = torch.tensor([[3, NEW_TOKEN, 4]])
    expected = logits(save_adapter(model, tmp_path / "adapter", **settings), ids)
    helpers.merge_adapter(tmp_path / "adapter", tmp_path / "merged", device="cpu")
    for folder in ("adapter", "merged"):
        torch.testing.assert_close(logits(load(tmp_path / folder).as_transformers(), ids), expected, atol=2e-3, rtol=0)


def test_a_merge_leaves_an_untouched_head_tied(tmp_path):
    _, adapter, expected = fine_tune(tmp_path, model=TIED)
    helpers.merge_adapter(adapter, tmp_path / "merged", device="cpu")
    merged = load(tmp_path / "merged").as_transformers()
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    assert_same(merged, expected)


def test_an_adapter_that_peft_has_merged_in_place_is_not_added_twice(tmp_path):
    _, adapter, expected = fine_tune(tmp_path)
    tuned = load(adapter).as_transformers()
    tuned.merge_adapter()
    assert_same(helpers.merge_adapter(tuned), expected)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"alora_invocation_tokens": [10, 11]}, "aLoRA"),
        ({"init_lora_weights": "pissa_niter_1"}, "path_initial_model_for_weight_conversion"),
    ],
)
def test_an_adapter_that_would_answer_wrongly_is_refused(settings, named, tmp_path):
    _, adapter, _ = fine_tune(tmp_path, **settings)
    with pytest.raises(helpers.UsageError, match=named):
        load(adapter)


def test_dora_is_refused_over_weights_that_peft_misreads(tmp_path):
    base, adapter, _ = fine_tune(tmp_path, use_dora=True)  # 32 wide, so that NF4's blocks run across rows.
    packed = helpers.quantize_gptq(base, tmp_path / "gptq", method="rtn", act_order=False, progress=False)
    for model, quant in ((base, "nf4"), (base, "int8"), (packed, None)):
        with pytest.raises(helpers.UsageError, match=r"DoRA.*unquantized"):
            load(model, quant=quant, adapter=adapter)


@pytest.mark.parametrize("settings", [{"layer_replication": [(0, 2), (1, 2)]}, {"lora_bias": True}])
def test_an_adapter_that_runs_but_cannot_be_merged_says_so(settings, tmp_path):
    _, adapter, expected = fine_tune(tmp_path, **settings)
    lm = load(adapter)
    assert_same(lm.as_transformers(), expected)
    with pytest.raises(helpers.UsageError, match="can't be merged"):
        helpers.merge_adapter(lm)
