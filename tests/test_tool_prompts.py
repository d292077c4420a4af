"""Prompts with tools, template arguments, messages of every usual shape, and the start of a reply."""

import json

import pytest
from transformers.utils import get_json_schema

from helpers import UsageError
from helpers.course.tiny import chatml_tokenizer
from helpers.errors import warn_once
from helpers.text.templates import Template
from helpers.text.window import Window
from tests.families import FAMILIES, assistant, tokenizer_of, weather
from tests.support import user

OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}
CALL = {"id": "call00000", "type": "function", "function": OSLO}
RESULT = {"role": "tool", "content": "4 C", "tool_call_id": "call00000"}
LOOP = [user("Hi"), assistant("", tool_calls=[CALL]), RESULT]


def template_of(family, tools=None, **template_args):
    return Template(tokenizer_of(family)).using(tools, template_args)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tool", [weather, get_json_schema(weather)], ids=["function", "schema"])
def test_the_prompt_is_transformers_own(family, tool):
    theirs = tokenizer_of(family).apply_chat_template(LOOP, tools=[tool], note="Be brief", add_generation_prompt=True)
    assert template_of(family, [tool], note="Be brief").encode(LOOP) == theirs["input_ids"]


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (assistant(None, tool_calls=[CALL], reasoning=None), RESULT),
        ({"role": "assistant", "tool_calls": [CALL]}, RESULT),
        (assistant("", tool_calls=[CALL | {"function": OSLO | {"arguments": '{"city": "Oslo"}'}}]), RESULT),
        (assistant("", tool_calls=[OSLO]), {"role": "tool", "content": "4 C"}),
        (LOOP[1], RESULT | {"content": [{"type": "text", "text": "4 "}, {"type": "text", "text": "C"}]}),
    ],
    ids=["null content", "no content", "arguments as text", "a completion's calls", "parts"],
)
def test_every_usual_shape_gives_the_same_prompt_and_is_left_unchanged(call, result):
    messages = [user("Hi"), call, result]
    before = json.dumps(messages)
    assert template_of("mistral").encode(messages) == template_of("mistral").encode(LOOP)
    assert json.dumps(messages) == before


def test_results_with_no_id_answer_the_calls_in_order():
    results = [{"role": "tool", "content": text} for text in "AB"]
    text = template_of("mistral").render([user("Hi"), assistant("", tool_calls=[OSLO, OSLO]), *results])
    assert text.endswith("[INST]call00000A[/INST][INST]call00001B[/INST]")


@pytest.mark.parametrize("family", ["qwen", "gpt-oss", "mistral"])
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_reaches_the_template_under_any_usual_key(family, key):
    assert "Hmm" in template_of(family).render([user("Hi"), assistant("Yes", **{key: "Hmm"}), user("Why?")])


def test_a_developer_message_is_a_system_message_where_the_template_has_no_such_role():
    developer, system = ([{"role": role, "content": "Be brief"}, user("Hi")] for role in ("developer", "system"))
    assert "<|im_start|>developer\nBe brief" in template_of("qwen").render(developer)
    for template in (template_of("mistral"), Template(chatml_tokenizer(), "user-bot")):
        assert template.encode(developer) == template.encode(system)


@pytest.mark.parametrize("family", FAMILIES)
def test_text_stays_text_in_tools_arguments_calls_results_and_reasoning(family):
    tokenizer = tokenizer_of(family)

    def added_tokens_in_prompt(text):
        tool = {"name": text, "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}
        call = assistant("", reasoning=text, tool_calls=[{"name": text, "arguments": {text: text}}])
        ids = template_of(family, [tool], note={text: [text]}).encode([user(text), call, RESULT | {"content": text}])
        return [token for token in ids if token in tokenizer.added_tokens_decoder]

    every_token = "".join(token.content for token in tokenizer.added_tokens_decoder.values())
    assert added_tokens_in_prompt(every_token + tokenizer.eos_token[:-1]) == added_tokens_in_prompt("a")


def test_with_no_tools_a_message_may_still_describe_tools_in_the_models_tags():
    messages = [user("Write <tool_call> first")]
    theirs = tokenizer_of("qwen").apply_chat_template(messages, add_generation_prompt=True)
    assert template_of("qwen").encode(messages) == theirs["input_ids"]


def test_later_arguments_are_added_to_earlier_ones_and_later_tools_replace_them():
    template = template_of("qwen", [weather], note="A", opening="B").using([], {"opening": "C"})
    assert template.render([user("Hi")]) == "A<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nC"


@pytest.mark.parametrize(
    ("tools", "template_args", "prompt", "message"),
    [
        (weather, None, LOOP, "pass a list"),
        ([{"type": "function"}], None, LOOP, "tool 0"),
        ([lambda city: 4], None, LOOP, "docstring"),
        ([{"name": "a", "description": {1, 2}}], None, LOOP, "JSON"),
        (None, {"note": "\ud83d"}, LOOP, "surrogate"),
        (None, "enable_thinking", LOOP, "pass a dict"),
        *[(None, {name: 1}, LOOP, name) for name in ("tokenize", "chat_template", "tools", "messages", "self")],
        ([weather], None, "Hi", "give the prompt as messages"),
        (None, None, [user([{"type": "image_url", "image_url": "a.png"}])], "image_url"),
        (None, None, [user("Hi"), assistant(None)], "content of message 1"),
        (None, None, LOOP[:2], "calls a tool"),
        (None, None, [user("Hi"), assistant("", tool_calls=[OSLO | {"arguments": "{"}]), RESULT], "message 1: weather"),
        ([weather], None, [user("Hi"), assistant("", tool_calls=[OSLO, OSLO]), RESULT], "a message of its own"),
        ([weather], None, [user("Hi"), {"role": "developer", "content": "Be brief"}], "instructions in message 1"),
    ],
)
def test_what_can_not_reach_the_model_is_refused(tools, template_args, prompt, message):
    with pytest.raises(UsageError, match=message):
        Template(tokenizer_of("gpt-oss")).using(tools, template_args).encode(prompt)


@pytest.mark.parametrize(
    "source", ["user-bot", "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"]
)
def test_a_template_that_would_drop_tools_is_refused_and_one_that_drops_calls_or_results_warns(source, caplog):
    warn_once.cache_clear()
    template = Template(chatml_tokenizer(), source)
    with pytest.raises(UsageError, match=r"leaves out the tool weather.*template="):
        template.using([weather], None)
    assert template.encode([*LOOP[:2], user("Thanks")])
    assert "leaves out a tool call" in caplog.text
    if source != "user-bot":  # That format has no tool role, and refuses the message.
        assert template.encode([user("Hi"), RESULT]) == template.encode([user("Hi")])
        assert "leaves out the tool's result" in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("start", ["It is", "It is ", ""])
def test_a_last_message_from_the_assistant_is_continued(family, start):
    messages = [user("Hi"), assistant(start)]
    theirs = tokenizer_of(family).apply_chat_template(messages, continue_final_message=True)
    assert template_of(family).encode(messages) == theirs["input_ids"]


def test_a_message_with_no_content_is_continued_inside_its_reasoning():
    messages = [user("Hi"), {"role": "assistant", "reasoning": "Let me"}]
    assert template_of("qwen").render(messages).endswith("assistant\n<think>\nLet me")
    assert template_of("gpt-oss").render(messages).endswith("analysis<|message|>Let me")
    with pytest.raises(UsageError, match="can't continue"):
        template_of("llama").render(messages)


def test_a_raw_template_gets_the_messages_unchanged_and_starts_a_new_turn():
    call = assistant("", tool_calls=[CALL | {"function": OSLO | {"arguments": '{"city": "Oslo"}'}}])
    messages = [user("Hi"), call, RESULT | {"content": "<think>"}, assistant("It is", tool_calls=None)]
    theirs = tokenizer_of("qwen").apply_chat_template(messages, add_generation_prompt=True)
    assert Template(tokenizer_of("qwen"), raw=True).encode(messages) == theirs["input_ids"]


@pytest.mark.parametrize(
    ("tools", "last_turn"),
    [
        ([{"name": "a", "description": "x" * 300}], [user("Hi")]),
        (None, [*LOOP[:2], RESULT | {"content": "x" * 300}]),
        (None, [user("Hi"), assistant("", tool_calls=[OSLO | {"arguments": {"city": "x" * 300}}]), RESULT]),
        (None, [user("Hi"), assistant("x" * 300)]),
    ],
    ids=["tools", "result", "call", "prefill"],
)
def test_the_window_counts_all_that_the_prompt_holds(tools, last_turn):
    template = template_of("mistral", tools)
    messages = [*LOOP, assistant("Cold")] * 8 + last_turn
    kept = Window(template, 600).fit(messages, continued=True)
    assert len(template.encode(kept)) <= 600 < len(template.encode(messages))
    assert len(kept) > len(last_turn) and kept == messages[-len(kept) :]
