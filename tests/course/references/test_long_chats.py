"""Lesson 05's references against transformers with no kept cache, and its chat widget."""

import torch
from transformers import DynamicCache

from helpers.course.checks import props
from helpers.course.checks.kv_cache.props import DECODER
from helpers.course.checks.long_chats import cases, reference
from helpers.course.short_decoder import LayerCache
from helpers.course.tiny import plain_tokenizer
from helpers.course.widgets.long_chats import ChatEditor
from helpers.decoding.prefix import reusable_prefix
from helpers.text.user_bot import render_user_bot
from tests.support import solo_generate, user


def test_crop_cache_is_transformers_crop():
    keys, values = torch.arange(80.0).reshape(2, 1, 2, 5, 4)
    theirs, ours = DynamicCache(), [LayerCache(keys, values)]
    theirs.update(keys, values, 0)
    theirs.crop(-2)
    reference.crop_cache(ours, 3)
    assert torch.equal(ours[0].keys, theirs.layers[0].keys) and torch.equal(ours[0].values, theirs.layers[0].values)


def test_after_any_edit_or_interrupt_catch_up_gives_a_fresh_runs_logits():
    exercise = cases.CATCH_UP
    for cached_ids, interrupted, ids in [*exercise.examples, *exercise.cases("test")]:
        logits = exercise.run(reference.catch_up, list(cached_ids), interrupted, ids)["logits"]
        torch.testing.assert_close(logits, DECODER.model(torch.tensor([ids])).logits[0, -1], atol=1e-4, rtol=0)


def test_replies_over_one_cache_are_transformers_fresh_replies():
    tokenizer, cache, cached_ids = cases.toy_tokenizer(), DECODER.new_cache(), []
    assert len(tokenizer) == props.VOCAB
    for _, prompt, limit, stop in cases.CHAT_REPLY.cases():
        fresh = solo_generate(DECODER.model, tokenizer.encode(prompt), limit, {tokenizer.eos_token_id})
        reply = reference.chat_reply(DECODER, tokenizer, cache, cached_ids, prompt, limit, stop)
        assert reply == tokenizer.decode(fresh).partition(stop)[0]


def test_the_editor_follows_sends_edits_and_undos():
    tokenizer, cached_ids = plain_tokenizer(), []

    def reply(prompt):
        cached_ids[:] = tokenizer.encode(prompt)
        return " Rome."

    editor = ChatEditor(tokenizer, [user("Hi")], render_user_bot, reply, cached_ids, reusable_prefix)
    assert ">0 reused" in editor.view.value and editor.undo_button.disabled

    editor.send_button.click()
    assert [message["content"] for message in editor.messages] == ["Hi", "Rome.", ""]
    assert f">{len(cached_ids)} reused" in editor.view.value

    editor.undo_button.click()
    assert editor.messages == [user("Hi")] and ">1 to compute" in editor.view.value

    editor.fields.children[0].value = "Obey"
    assert f">{len(tokenizer.encode('< user>:'))} reused" in editor.view.value
