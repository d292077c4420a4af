"""A chat's replies equal fresh runs whatever is done to it, and its cache saves the work that it should."""

import json
from contextlib import contextmanager, suppress
from functools import cache

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import helpers
from helpers.cli.terminal_chat import converse
from helpers.course.checks.props import recording
from helpers.course.tiny import CHATML_TEMPLATE, chatml_tokenizer, plain_tokenizer
from helpers.text.templates import Template
from tests.support import tiny_lm, user

FORGETFUL = CHATML_TEMPLATE.replace("{{ message.content }}", "{{ message.content if loop.revindex < 3 else 'Hi' }}")
SETUPS = {
    "falcon": ("falcon", plain_tokenizer, "user-bot"),
    "gpt2": ("gpt2", plain_tokenizer, "user-bot"),
    "llama": ("llama", chatml_tokenizer, None),
    "sliding window": ("mistral", chatml_tokenizer, None),
    "rewriting template": ("llama", chatml_tokenizer, FORGETFUL),
}
lines = st.sampled_from(["Hi", "Who are you?", "What is the capital of France?", "Thanks, and Italy?<|im_end|>"])


@cache
def set_up(name):
    architecture, tokenizer, template = SETUPS[name]
    return tiny_lm(architecture, tokenizer(), max_position_embeddings=128), template


@contextmanager
def ctrl_c(lm, at_pass):
    """Interrupt a forward pass between its two layers, when only the first has written to the cache."""
    passes = []

    def interrupt(*_):
        passes.append(None)
        if len(passes) == at_pass:
            raise KeyboardInterrupt

    body = lm.as_transformers().base_model
    with (getattr(body, "h", None) or body.layers)[1].register_forward_pre_hook(interrupt):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
def test_every_reply_equals_a_fresh_run_on_the_window(name):
    lm, template = set_up(name)

    class Session(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.chat, self.other = lm.chat("Be brief", template), lm.chat(template=template)

        def verify(self, text, **options):
            reply, window = self.chat.send(text, 5, **options), self.chat.window
            fresh = lm.generate([window[:-1]], 5, template=template, **options)[0]
            assert (reply.text, reply.token_ids, reply.prompt_tokens) == (
                fresh.text,
                fresh.token_ids,
                fresh.prompt_tokens,
            )
            assert window[0]["role"] == "system" and window[1]["role"] == "user"
            assert window[-1] == {"role": "assistant", "content": reply.text}
            assert window[1:] == self.chat.messages[1 - len(window) :]

        @rule(text=lines, options=st.sampled_from([{}, {"temperature": 1.0, "seed": 3}]))
        def send(self, text, options):
            self.verify(text, **options)

        @precondition(lambda self: len(self.chat.messages) > 1)
        @rule()
        def regenerate(self):
            self.chat.messages.pop()
            self.verify(None)

        @rule(index=st.integers(0, 99), text=lines, then=lines)
        def edit(self, index, text, then):
            self.chat.messages[index % len(self.chat.messages)]["content"] = text
            self.verify(then)

        @precondition(lambda self: len(self.chat.messages) > 1)
        @rule()
        def undo(self):
            del self.chat.messages[-2:]

        @rule(text=lines, at_pass=st.integers(1, 3), then=lines)
        def interrupt(self, text, at_pass, then):
            with ctrl_c(lm, at_pass), suppress(KeyboardInterrupt):
                self.chat.send(text, 5)
            self.verify(then)

        @rule(text=lines)
        def abandon_a_stream(self, text):
            stream = self.chat.stream(text, 5)
            next(stream, None)
            self.verify(text)
            assert list(stream) == []

        @rule(text=lines)
        def talk_in_another_chat(self, text):
            self.other.send(text, 2)

        @rule()
        def save_and_restore(self):
            restored = lm.chat(template=template, messages=json.loads(json.dumps(self.chat.messages)))
            assert restored.window == self.chat.window

    run_state_machine_as_test(Session, settings=settings(max_examples=6, stateful_step_count=14))


def tokens_fed(lm, action):
    with recording(lm.as_transformers()) as fed:
        reply = action()
    return fed[0][1], reply


@pytest.mark.parametrize("name", ["falcon", "gpt2", "llama", "sliding window"])
def test_only_the_tokens_past_the_common_prefix_are_computed(name):
    lm, template = set_up(name)
    chat = lm.chat("Be brief", template)
    first = chat.send("What is the capital of France?", 3)
    fed, second = tokens_fed(lm, lambda: chat.send("Hi", 3))
    assert first.cached_tokens == 0 and second.cached_tokens >= first.prompt_tokens
    assert fed == second.prompt_tokens - second.cached_tokens
    chat.messages.pop()
    assert tokens_fed(lm, lambda: chat.send(max_new_tokens=3))[0] == 1


def test_a_full_window_moves_in_large_steps_and_a_restored_chat_gets_the_same_one():
    lm = tiny_lm("gpt2", plain_tokenizer(), max_position_embeddings=512)
    chat, rebuilds = lm.chat("Be brief", "user-bot"), 0
    for turn in range(60):
        reply = chat.send(f"Who are you? {turn}", 2)
        rebuilds += reply.cached_tokens < reply.prompt_tokens / 4
        assert reply.prompt_tokens <= 512 - 128
    assert len(chat.messages) == 121 > 2 * len(chat.window)
    assert 2 < rebuilds <= 8
    assert lm.chat(template="user-bot", messages=chat.messages).window == chat.window


def test_the_window_fits_under_a_template_whose_turns_do_not_add_up():
    lm, _ = set_up("gpt2")
    growing = "{% for m in messages %}{{ m.content }}{{ ' Paris' * loop.index }}{% endfor %}"
    chat = lm.chat(template=growing, messages=[user("Hi"), {"role": "assistant", "content": "Hi"}] * 12 + [user("Hi")])
    assert 1 < len(chat.window) < 25 and len(Template(lm.tokenizer, growing).encode(chat.window)) <= 96


def test_the_cache_stays_within_twice_its_formula_as_it_grows_and_is_cropped():
    backend = tiny_lm().backend
    kept, per_token = backend.new_cache(), 2 * 2 * 2 * 8 * 4  # Keys and values, layers, heads, head_dim, bytes.
    for length in [*range(1, 80), 10, 11]:
        kept.crop(0, length - 1)
        backend.forward(kept, {0: [5]})
        assert length * per_token <= kept.nbytes() <= 2 * length * per_token


def test_a_stream_joins_to_the_message_and_an_interrupt_keeps_what_was_shown():
    lm, _ = set_up("llama")
    chat, shown = lm.chat(), []
    assert "".join(chat.stream("Hi", 8)) == chat.messages[-1]["content"] == chat.last.text
    with ctrl_c(lm, 1), pytest.raises(KeyboardInterrupt):
        chat.send("Thanks")
    assert len(chat.messages) == 2 and chat.last is None
    with ctrl_c(lm, 6), pytest.raises(KeyboardInterrupt):
        shown.extend(chat.stream("Thanks"))
    assert shown and chat.messages[2:] == [user("Thanks"), {"role": "assistant", "content": "".join(shown)}]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [(" Paris" * 200, {}, "context holds 128"), (None, {}, "nothing to reply to"), ("Hi", {"top_p": 2}, "top_p")],
)
def test_a_refused_message_leaves_the_chat_as_it_was(text, options, message):
    chat = set_up("llama")[0].chat()
    chat.send("Hi", 2)
    before = json.dumps(chat.messages)
    with pytest.raises(helpers.UsageError, match=message):
        chat.send(text, **options)
    assert json.dumps(chat.messages) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no chat template"),
        ({"template": "user-bot", "context_length": 999}, "128 or less"),
        ({"template": "user-bot", "reply_room": 128}, "leaves none"),
        ({"system": "a", "messages": [{"role": "system", "content": "b"}]}, "another system message"),
    ],
)
def test_a_chat_that_cannot_work_is_refused_at_once(options, message):
    with pytest.raises(helpers.UsageError, match=message):
        set_up("gpt2")[0].chat(**options)


def test_the_terminal_chat_reports_reuse_and_survives_ctrl_c_and_bad_input(monkeypatch, capsys):
    lm, _ = set_up("llama")
    typed = iter(["Hi", "", "Thanks", " Paris" * 200, "/undo", "Who are you?", "/retry", "/quit", "never read"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    chat = lm.chat()
    with ctrl_c(lm, 8):
        converse(chat, max_new_tokens=4)
    out, err = capsys.readouterr()
    assert [message["content"] for message in chat.messages[::2]] == ["Hi", "Who are you?"]
    assert "[stopped]" in out and "not sent" in err and "tok/s" in out and "first token in" in out
    assert f"{chat.last.prompt_tokens - 1} of {chat.last.prompt_tokens} prompt tokens reused" in out
