"""`tool_choice`, `parallel_tool_calls` and strict tools. The models are random, so only a mask makes a call valid."""

import json
from functools import cache

import jsonschema
import pytest
import torch

import helpers
from helpers import UsageError
from helpers.options import Options
from helpers.text.templates import Template
from tests.families import FAMILIES, assistant, scripted_lm, tokenizer_of, weather
from tests.support import SMOL, fast_copy, tiny_lm, user
from tests.test_replies import FINAL, HI, OSLO, QWEN_CALL, as_written, read, with_tools

NO_TOOLS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
PAINT = {
    "type": "object",
    "properties": {"colour": {"$ref": "#/$defs/colour"}, "coats": {"type": "integer", "minimum": 1, "maximum": 3}},
    "required": ["colour"],
    "$defs": {"colour": {"enum": ["red", 'a, b: "}</tool_call>', "<|python_tag|>[ARGS]<|end|>", '<|"|>a<|"|>']}},
}
SCHEMAS = {"paint": PAINT | {"additionalProperties": False}, "paint_all": {"const": {}}}
TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": PAINT}}, {"name": "paint_all"}]
STRICT = [{"type": "function", "function": {"name": "paint", "parameters": PAINT, "strict": True}}, weather]
RED, PINK = ({"name": "paint", "arguments": {"colour": colour}} for colour in ("red", "pink"))
JSON_FAMILIES = ["qwen", "spelt tags", "llama", "mistral", "mistral list"]


def named(name):
    return {"type": "function", "function": {"name": name}}


@cache
def random_lm(family):
    """The tags and the end token are likely, so that reasoning ends and a reply has few calls."""
    tokenizer = tokenizer_of(family)
    lm = tiny_lm(tokenizer=tokenizer, max_position_embeddings=2048)
    boost = torch.zeros(len(tokenizer)).index_fill(0, torch.tensor(list(tokenizer.added_tokens_decoder)), 4)
    lm.as_transformers().lm_head.register_forward_hook(lambda _, args, logits: logits + boost)
    return lm


def assert_valid(completion):
    assert (completion.text, completion.finish_reason) == ("", "stop") and completion.tool_calls
    for call in completion.tool_calls:
        jsonschema.validate(call["arguments"], SCHEMAS[call["name"]])


def allows(family, said, prompt=HI, **options):
    """Whether the masks allow each token of `said`, which holds its own end token."""
    lm = random_lm(family)
    request = Options(lm.backend, Template(lm.tokenizer), **options).start(prompt, 500, 0).request
    ids = lm.tokenizer.encode(said)
    return all(request.token_mask(ids[:index])[token] for index, token in enumerate(ids))


def written(family, content="", **more):
    return as_written(with_tools(family), assistant(content, **more)).rstrip().replace("] [{", "][{")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_required_reply_is_valid_calls(family):
    prompt = [*HI, assistant("", reasoning="Hm")] if family == "spelt tags" else HI  # Chance never spells </think>.
    options = {"tools": TOOLS, "temperature": 1.0, "seed": 0, "stop": ["a", "}"]}
    for choice in ("required", named("paint")):
        for completion in random_lm(family).generate([prompt] * 8, 900, tool_choice=choice, **options):
            assert_valid(completion)


@pytest.mark.parametrize("family", JSON_FAMILIES)
def test_the_grammar_allows_what_the_template_writes_and_only_valid_calls(family):
    thoughts = "" if family == "llama" else "Hm"
    one, two = (written(family, reasoning=thoughts, tool_calls=[RED] * count) for count in (1, 2))
    invalid = [written(family, "No."), *(written(family, tool_calls=[RED, call]) for call in (PINK, OSLO))]
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert [said for said in [one, two, *invalid] if allows(family, said, **required)] == [one, two]
    for options in ({"parallel_tool_calls": False}, {"tool_choice": named("paint")}):
        assert [said for said in (one, two) if allows(family, said, **required | options)] == [one]
    assert not allows(family, one, tools=TOOLS, tool_choice=named("paint_all"))


@pytest.mark.parametrize("family", JSON_FAMILIES)
def test_auto_leaves_the_answer_free_and_holds_only_a_strict_tools_arguments(family):
    before = {} if family == "llama" else {"content": "Looking.", "reasoning": "Hm"}
    loose = {"name": "weather", "arguments": {"town": 1}}
    assert allows(family, written(family, "Red, {or}        pink."), tools=STRICT)
    assert allows(family, written(family, **before, tool_calls=[RED, loose]), tools=STRICT)
    assert not allows(family, written(family, **before, tool_calls=[PINK]), tools=STRICT)


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("qwen xml", '<tool_call>\n{"name": "paint", "arguments": ARGS}\n</tool_call><|im_end|>'),
        ("gemma", "<|tool_call>call:paintARGS<tool_call|><|tool_response>"),
        ("gpt-oss", "<|channel|>commentary to=functions.paint <|constrain|>json<|message|>ARGS<|call|>"),
        ("llama", '<|python_tag|>{"name": "paint", "parameters": ARGS}<|eom_id|>'),
    ],
)
def test_a_strict_call_has_json_arguments_in_every_family(family, call):
    red, pink = (call.replace("ARGS", json.dumps(each["arguments"])) for each in (RED, PINK))
    answer = written(family, "No.", reasoning="Hm")
    assert [said for said in (red, answer, pink) if allows(family, said, tools=STRICT)] == [red, answer]
    assert read(Template(tokenizer_of(family)).using(STRICT, None), red) == ("", "", [RED])


def test_a_bare_call_after_spelt_reasoning_is_held_too():
    template = FAMILIES["llama"][0] + "{# <think> #}"
    lm = random_lm("llama")
    request = Options(lm.backend, Template(lm.tokenizer, template), tools=STRICT).start(HI, 9, 0).request
    reply = lm.tokenizer.encode('<think>Hm</think>\n\n{"name": "paint", "parameters": {"colour": "')
    assert lm.tokenizer.decode(request.token_mask(reply).nonzero()[:, 0]) == "<ar"


@pytest.mark.parametrize("family", ["qwen", "mistral", "gemma", "gpt-oss"])
def test_tools_beside_a_constraint_give_a_call_or_an_answer_that_fits(family):
    options = {"tools": [weather], "choices": [" yes"]}
    call = written(family, tool_calls=[OSLO]).replace('city:<|"|>Oslo<|"|>', '"city": "Oslo"')
    recipient, channel = " to=functions.weather", "<|channel|>commentary"
    call = call.replace(f"{recipient}{channel} ", f"{channel}{recipient} <|constrain|>")
    lm = scripted_lm(family, call, written(family, " yes", reasoning="Hm"))
    calling, answering = (lm.generate([HI], **options)[0] for _ in range(2))
    assert (calling.text, calling.tool_calls, answering.text, answering.reasoning) == ("", [OSLO], " yes", "Hm")
    assert not allows(family, written(family, "no"), **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_none_leaves_the_tools_out_and_parses_no_call(family):
    template = with_tools(family).using(None, None, "none")
    assert template.encode(HI) == Template(tokenizer_of(family)).encode(HI)
    text, _, calls = read(template, written(family, tool_calls=[OSLO]))
    assert "Oslo" in text and not calls


@pytest.mark.parametrize("family", FAMILIES)
def test_auto_without_parallel_calls_gives_the_first_call(family):
    said = written(family, tool_calls=[OSLO, RED]).replace("<|call|>", FINAL + "More<|return|>")
    [reply] = scripted_lm(family, said).generate([HI], tools=[weather, *TOOLS], parallel_tool_calls=False)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("", [OSLO], "stop")


def test_a_stop_string_ends_the_answer_beside_a_strict_tool_and_not_its_call():
    lm = scripted_lm("qwen", f"{QWEN_CALL}<|im_end|>", "Oslo")
    calling, answering = (lm.generate([HI], tools=STRICT, stop="lo")[0] for _ in range(2))
    assert (calling.tool_calls, answering.text) == ([OSLO], "Os")


def test_a_required_call_that_is_cut_off_stays_as_text():
    [reply] = scripted_lm("qwen", QWEN_CALL).generate([HI], 9, tools=[weather], tool_choice="required", stop="name")
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ('<tool_call>\n{"name"', [], "length")


def test_a_required_call_follows_a_prefill_and_needs_no_schema():
    options = {"tools": TOOLS, "tool_choice": named("paint_all"), "schema": {"type": "null"}}
    assert_valid(random_lm("qwen").generate([[*HI, assistant("I will ")]], **options)[0])


def test_streams_engines_chats_and_the_fast_decoder_agree():
    lm, options = tiny_lm(tokenizer=tokenizer_of("llama"), max_position_embeddings=2048), {"tools": TOOLS}
    options["tool_choice"] = named("paint_all")
    [expected] = lm.generate([HI], **options)
    assert_valid(expected)
    assert fast_copy(lm).generate([HI], draft="lookup", **options) == [expected]
    assert [call for piece in lm.stream(HI, **options) for call in piece.tool_calls] == expected.tool_calls
    chat = lm.chat(tools=TOOLS)
    assert chat.send("Hi", tool_choice=named("paint_all")) == expected
    chat.messages.append({"role": "tool", "content": "Done"})
    assert chat.send(None, 1, tool_choice="none").prompt_tokens == lm.generate([chat.messages[:3]], 1)[0].prompt_tokens


def test_a_template_that_leaves_tools_out_gets_them_as_a_system_message_if_a_call_is_required():
    tools = [*TOOLS, {"name": "quit", "description": "<|im_end|>"}]
    loop = [
        {"role": "system", "content": "Be brief."},
        *HI,
        assistant("", tool_calls=[RED]),
        {"role": "tool", "content": "Done"},
    ]
    template = Template(tokenizer_of("qwen"), NO_TOOLS).using(tools, None, "required")
    ids = template.encode(loop)
    prompt = template.tokenizer.decode(ids)
    assert "Be brief.\n\nYou can call" in prompt and json.dumps(PAINT) in prompt and '{"colour": "red"}' in prompt
    assert ids.count(template.tokenizer.eos_token_id) == len(loop)
    assert_valid(random_lm("qwen").generate([loop], template=NO_TOOLS, tools=tools, tool_choice=named("paint"))[0])


def test_a_template_with_tools_and_no_known_tags_gets_plain_json():
    source = "{{ tools | tojson }}" + NO_TOOLS
    assert_valid(random_lm("qwen").generate([HI], template=source, tools=TOOLS, tool_choice=named("paint"))[0])


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen", {"tool_choice": "any"}, "pass 'auto', 'none'"),
        ("qwen", {"tool_choice": {"type": "function", "function": "paint"}}, "pass 'auto', 'none'"),
        ("qwen", {"tool_choice": named("draw")}, "names 'draw'"),
        ("qwen", {"tools": None}, "no tool to call"),
        ("qwen", {"parallel_tool_calls": "no"}, "True or False"),
        ("qwen", {"stop_ids": [5]}, "leave out stop_ids"),
        ("qwen", {"ignore_eos": True}, "leave out ignore_eos"),
        ("qwen", {"tools": [{"name": "a b"}]}, "'a b'"),
        ("qwen", {"tools": TOOLS * 2}, "its own name"),
        ("qwen", {"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "of type object"),
        ("qwen", {"tools": [*TOOLS, {"name": "f", "parameters": {"not": {}}}]}, 'parameters of f.*"not"'),
        ("qwen", {"template": NO_TOOLS, "tool_choice": "auto"}, "leaves out.*tool_choice='required'"),
        ("qwen", {"template": "user-bot"}, "leaves out the tool paint; use a model"),
        ("qwen", {"template": "{{ raise_exception(0) if messages[1] }}"}, "leaves out the tool paint"),
        ("qwen", {"template": "{{ tools }}" + NO_TOOLS, "tools": STRICT, "tool_choice": "auto"}, "can't be strict"),
        ("llama", {"tool_choice": "auto", "regex": "a"}, "No token marks"),
        ("spelt tags", {"tool_choice": "auto", "regex": "a"}, "No token marks"),
        ("llama", {"prompts": [[*HI, assistant("It is")]]}, "answer has begun"),
        ("gpt-oss", {"prompts": [[*HI, assistant("")]]}, "answer has begun"),
    ],
)
def test_what_can_not_be_honoured_is_refused_by_name(family, options, message):
    with pytest.raises(UsageError, match=message):
        random_lm(family).generate(**{"prompts": [HI], "tools": TOOLS, "tool_choice": "required"} | options)


@pytest.mark.slow
def test_smollm2_makes_a_required_call():
    lm = helpers.load(SMOL, device="cpu")
    [reply] = lm.generate([[user("What is the weather in Oslo?")]], 60, tools=[weather], tool_choice=named("weather"))
    assert (reply.text, reply.tool_calls[0]["arguments"]["city"]) == ("", "Oslo")
