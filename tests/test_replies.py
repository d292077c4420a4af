"""Replies sorted into reasoning, tool calls and text: by the reader alone, and then through the library."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_parsing import parse_response

import helpers
from helpers.cli.options import template_variables
from helpers.cli.terminal_chat import converse
from helpers.course.tiny import plain_tokenizer
from helpers.text.templates import Template
from tests.families import FAMILIES, assistant, new_tokenizer, scripted_lm, tokenizer_of, weather
from tests.support import user
from tests.test_text import PIECES

HI = [user("Hi")]
OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}
AWKWARD = {"name": "weather", "arguments": {"city": ' 0150, a:{"b"}\n日', "days": 3}}
QWEN_CALL = f"<tool_call>\n{json.dumps(OSLO)}\n</tool_call>"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


def read(template, said, prompt=HI, stops=(), constrained=False):
    """Return the text, the reasoning and the calls. A reply with no end token was cut off by the limit."""
    reader = template.reply_text(prompt, template.encode(prompt), stops, constrained)
    shown, end_token = "", None
    for token in template.tokenizer.encode(said) if isinstance(said, str) else said:
        if token in template.end_ids or reader.stopped:
            end_token = token
            break
        shown += reader.add(token)
    assert shown + reader.finish(end_token) == reader.text
    return reader.text, "".join(reader.reasoning), reader.tool_calls


def with_tools(family, **template_args):
    return Template(tokenizer_of(family)).using([weather], template_args)


def as_written(template, message):
    return template.render([*HI, message], add_generation_prompt=False).removeprefix(template.render(HI))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_message_that_the_template_writes_is_read_back(family):
    template = with_tools(family)
    thoughts = "" if family == "llama" else "Be\n\nbrief."
    cases = [("Paris.\n\nOr {not}.", "", []), ("Paris.", thoughts, []), ("", thoughts, [AWKWARD])]
    if family not in ("llama", "gpt-oss"):
        cases.append(("Looking.", thoughts, [OSLO, AWKWARD]))
    for text, reasoning, calls in cases:
        said = as_written(template, assistant(text, reasoning=reasoning, tool_calls=calls))
        assert read(template, said) == (text, reasoning, calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_off_or_malformed_stays_as_text(family):
    template = with_tools(family)
    *ids, end = template.tokenizer.encode(as_written(template, assistant("", tool_calls=[OSLO])).rstrip())
    for length in range(1, len(ids)):
        assert read(template, ids[:length]) == (template.tokenizer.decode(ids[:length]), "", [])
    broken = template.tokenizer.decode(ids).replace("}", "]").replace("</parameter>", "")
    assert read(template, [*template.tokenizer.encode(broken), end]) == (broken, "", [])


@pytest.mark.parametrize(
    "body",
    ['{"name": "f", "arguments": {"a": NaN}}', r'{"name": "f", "arguments": {"a": "\ud83d"}}', '{"name": "f", "a": 1}',
     '{"name": "f", "arguments": [1]}', "[]", "[" * 1100, "<function=f>lost</function>"],
    ids=range(7),
)  # fmt: skip
def test_a_bad_call_does_not_spoil_the_next(body):
    bad = f"<tool_call>{body}</tool_call>"
    assert read(with_tools("qwen"), f"{bad}\n{QWEN_CALL}<|im_end|>") == (bad, "", [OSLO])


@pytest.mark.parametrize(
    ("family", "said", "parts"),
    [
        ("qwen", f"<tool_call>{json.dumps(OSLO)}<|im_end|>", ("", "", [OSLO])),
        ("qwen", f"A\n{QWEN_CALL}\nB\n", ("A\nB\n", "", [OSLO])),
        ("qwen", f"<think>\n{QWEN_CALL}", ("", QWEN_CALL, [])),
        ("qwen", "\n<think>\n\n</think>\n\n    pass", ("    pass", "", [])),
        ("llama", f"<|python_tag|>{json.dumps(OSLO)}; {json.dumps(OSLO)}<|eom_id|>More", ("", "", [OSLO, OSLO])),
        ("llama", '{"name": "Ada", "parameters": {}}', ('{"name": "Ada", "parameters": {}}', "", [])),
        ("mistral", '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}\nDone', ("Done", "", [OSLO])),
        ("gemma", "A<|channel>thought\nB\n<channel|>C<|channel>thought\n<channel|>", ("AC", "B", [])),
        (
            "gemma",
            "<|tool_call>call:a-b{c-d:[{e:null}]}<tool_call|>",
            ("", "", [{"name": "a-b", "arguments": {"c-d": [{"e": None}]}}]),
        ),
        ("gpt-oss", f"{ANALYSIS}A<|end|><|start|>assistant{ANALYSIS}B<|end|><|start|>assis", ("", "A\n\nB", [])),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>More',
            ("Looking.", "", [OSLO]),
        ),
    ],
)  # fmt: skip
def test_what_models_write_beyond_their_templates(family, said, parts):
    assert read(with_tools(family), said) == parts


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt-oss"])
@given(pieces=st.lists(st.sampled_from(["a", " ", "\n", "<", "</think>", "a<think>", QWEN_CALL, json.dumps(OSLO)])))
def test_with_no_tools_an_ordinary_answer_is_left_alone(family, pieces):
    assert read(Template(tokenizer_of(family)), "".join(pieces)) == ("".join(pieces), "", [])


def test_a_string_prompt_and_a_raw_template_are_not_parsed():
    said = "<think>A</think>B"
    assert read(Template(tokenizer_of("qwen")), said, "Hi") == (said, "", [])
    assert read(Template(tokenizer_of("qwen"), raw=True), said) == (said, "", [])


def test_a_tag_that_has_a_token_is_text_when_it_is_spelt_out():
    spelt = [token for character in QWEN_CALL for token in tokenizer_of("qwen").encode(character)]
    assert read(with_tools("qwen"), spelt) == (QWEN_CALL, "", [])


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", QWEN_CALL, "<", "\n", " ", "a", "."])), st.data()
)
def test_the_parts_do_not_depend_on_where_tokens_end(pieces, data):
    template, said = with_tools("spelt tags"), "".join(pieces)
    parser = template.format.parser(template.format.start(HI, []), constrained=False)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(said))))), len(said)]
    text = "".join(parser.add(0, said[start:end]) for start, end in pairwise(cuts))
    assert (text + parser.finish("", True), "".join(parser.reasoning), parser.tool_calls) == read(template, said)


@pytest.mark.parametrize(
    ("family", "opening", "prefill", "said", "parts"),
    [
        ("qwen", "<think>\n", [], "A\n</think>\n\nB", ("B", "A")),
        ("qwen", "<think>\n", [], "<think>\nA\n</think>\n\nB", ("B", "A")),
        ("qwen", "<think>\n\n</think>\n\n", [], "B", ("B", "")),
        ("qwen", "", [assistant(None, reasoning="Let")], "\nme\n</think>\n\nB", ("B", "\nme")),
        ("qwen", "", [assistant("<think>Let")], " me</think>B", ("B", " me")),
        ("qwen", "", [assistant("Write")], " <think>", (" <think>", "")),
        ("gpt-oss", "", [assistant(None, reasoning="Let")], f" me{FINAL}B", ("B", " me")),
        ("gpt-oss", "", [assistant("It is")], " B", (" B", "")),
        ("gpt-oss", "", [assistant("")], "B", ("B", "")),
        ("llama", "", [assistant("It is ")], " B", ("B", "")),
    ],
)
def test_the_reply_goes_on_where_the_prompt_ends(family, opening, prefill, said, parts):
    assert read(with_tools(family, opening=opening), said, [user("<think>"), *prefill]) == (*parts, [])


def test_a_prefill_and_its_continuation_join_with_one_space():
    plain, prompt = Template(plain_tokenizer(), "user-bot"), [*HI, assistant("It is ")]
    assert plain.render(prompt) == "< user>: Hi\n< bot>: It is"
    assert read(plain, " Paris\n< user>:", prompt)[0] == "Paris"
    assert read(plain, " Paris\n< user>:", [*HI, assistant("It is")])[0] == " Paris"
    assert read(Template(PIECES), "a", [*HI, assistant("Hi")])[0] == " a"


def test_stop_strings_end_the_answer_and_not_the_reasoning_or_a_call():
    said = f"<think>A o.</think>{QWEN_CALL}Two. Three"
    assert read(with_tools("qwen"), said, stops=["o"]) == ("Tw", "A o.", [OSLO])
    assert read(with_tools("qwen"), said, stops=["</think>"]) == ("", "A o.", [])
    assert read(with_tools("qwen"), said, stops=["</tool_call>"]) == ("", "A o.", [OSLO])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("answer", ["\n a\n", json.dumps(OSLO), "a" + QWEN_CALL])
def test_a_constrained_answer_is_all_that_follows_the_preamble(family, answer):
    template = Template(tokenizer_of(family), holds_calls=False).using([weather], None)
    opening, closing, open_answer = template.preamble(HI, template.encode(HI))
    assert read(template, open_answer + answer, constrained=True) == (answer, "", [])
    assert (opening is None) == (family == "llama")
    if opening:
        assert read(template, f"{opening}Hm{closing}{open_answer}{answer}", constrained=True) == (answer, "Hm", [])


@pytest.mark.parametrize(("tags", "reasoning"), [("[THINK] [/THINK]", "A[/THINK]B"), ("◁hm▷ ◁/hm▷", "A")])
def test_constrained_reasoning_ends_where_the_grammar_ends_it(tags, reasoning):
    """The grammar takes a bracketed tag as a token, and any other added token as text that may be spelt out."""
    tokenizer, (opening, closing) = new_tokenizer("llama"), tags.split()
    tokenizer.add_tokens([opening, closing])
    tokenizer.response_template = {"fields": {"thinking": {"open": opening, "close": closing}}}
    spelt = [token for character in f"A{closing}B" for token in tokenizer.encode(character)]
    said = [*tokenizer.encode(opening), *spelt, *tokenizer.encode(closing)]
    assert read(Template(tokenizer), said, constrained=True)[1] == reasoning


def test_the_preamble_follows_the_prompt():
    def opening(text, prompt=HI):
        template = with_tools("qwen", opening=text)
        return template.preamble(prompt, template.encode(prompt)).open_reasoning

    assert [opening(text) for text in ("", "<think>\n", "<think>\n\n</think>\n\n")] == ["<think>", "", None]
    assert opening("", [*HI, assistant("It is")]) is None


def test_a_constrained_answer_keeps_its_first_space_and_the_users_label():
    assert read(Template(PIECES), "a", constrained=True)[0] == " a"
    assert read(Template(plain_tokenizer(), "user-bot"), " a\n< user>:", constrained=True)[0] == " a\n< user>:"


def test_a_tokenizers_own_response_template_is_read_as_transformers_reads_it():
    tokenizer = new_tokenizer("llama")
    calls = {"open": "<do>", "close": "</do>", "repeats": True, "content": "json"}
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant", "fields": fields}
    tokenizer.chat_template += "{# <do> #}"
    said = f"<hm>A</hm>B<do>{json.dumps(OSLO)}</do>"
    theirs = parse_response(said, tokenizer.response_template, prefix="")
    ours = read(Template(tokenizer).using([weather], None), said)
    assert ours == (theirs["content"], theirs["thinking"], theirs["tool_calls"])


def test_a_stream_joins_to_the_completion():
    said = f"<think>\nHm\n</think>\n\nLooking.\n{QWEN_CALL}<|im_end|>"
    lm = scripted_lm("qwen", said, said)
    [whole], pieces = lm.generate([HI], tools=[weather]), list(lm.stream(HI, tools=[weather]))
    assert (whole.text, whole.reasoning, whole.tool_calls) == ("Looking.", "Hm", [OSLO])
    assert "".join(pieces) == "Looking." and "".join(piece.reasoning for piece in pieces) == "Hm"
    assert [call for piece in pieces for call in piece.tool_calls] == [OSLO]


@pytest.mark.parametrize("family", ["qwen", "spelt tags", "mistral", "gemma", "gpt-oss"])
def test_a_model_reasons_freely_and_then_meets_its_constraint(family):
    said = as_written(with_tools(family), assistant("no", reasoning="Maybe.")).rstrip()
    [reply] = scripted_lm(family, said).generate([HI], choices=["yes", "no"])
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("no", "Maybe.", "stop")


@pytest.mark.parametrize("family", ["qwen", "llama", "mistral", "gemma", "gpt-oss"])
def test_a_chat_calls_a_tool_and_reuses_its_cache(family):
    turns = [assistant("", reasoning="Hm", tool_calls=[OSLO]), assistant("Cold.")]
    chat = scripted_lm(family, *(as_written(with_tools(family), turn).rstrip() for turn in turns)).chat(tools=[weather])
    first = chat.send("Hi")
    with pytest.raises(helpers.UsageError, match="calls a tool"):
        chat.send()
    chat.messages.append({"role": "tool", "content": "4 C"})
    second = chat.send()
    assert (first.tool_calls, second.text, second.reasoning) == ([OSLO], "Cold.", None)
    assert second.cached_tokens >= first.prompt_tokens + len(first.token_ids)
    assert chat.messages[1]["tool_calls"] == [{"id": "call00000", "type": "function", "function": OSLO}]
    assert json.loads(json.dumps(chat.messages)) == chat.window


@pytest.mark.parametrize(
    ("prefill", "said"),
    [
        (assistant("It is", reasoning="Let me"), " cold"),
        (assistant(None, reasoning="Let"), " me\n</think>\n\nIt is cold"),
        (assistant("<think>\nLet"), " me\n</think>\n\nIt is cold"),
    ],
)
def test_a_chat_continues_a_prefill_but_not_its_own_finished_reply(prefill, said):
    chat = scripted_lm("qwen", said, "<|im_end|>").chat(messages=[*HI, prefill])
    chat.send()
    assert chat.messages == [*HI, assistant("It is cold", reasoning_content="Let me")]
    with pytest.raises(helpers.UsageError, match="nothing to reply to"):
        chat.send()


def test_tools_and_arguments_can_be_given_to_one_turn_of_a_chat():
    chat = scripted_lm("qwen", f"Hm</think>{QWEN_CALL}<|im_end|>", f"{QWEN_CALL}<|im_end|>").chat()
    first = chat.send("Hi", tools=[weather], template_args={"opening": "<think>"})
    assert (first.reasoning, first.tool_calls, chat.send("Again").text) == ("Hm", [OSLO], QWEN_CALL)


def test_the_terminal_shows_reasoning_apart_from_the_answer(monkeypatch, capsys):
    typed = iter(["Hi", "/quit"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    converse(scripted_lm("gpt-oss", f"{ANALYSIS}Be brief.{FINAL}Paris.<|return|>").chat())
    assert "thinking> Be brief.\n\nbot> Paris.\n[" in capsys.readouterr().out


def test_the_flag_for_template_arguments_takes_a_json_object():
    assert template_variables('{"enable_thinking": false}') == {"enable_thinking": False}
    for text in ("enable_thinking=false", "[]"):
        with pytest.raises(helpers.UsageError, match="--template-args"):
            template_variables(text)
