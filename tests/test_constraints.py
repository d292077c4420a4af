"""`schema=`, `regex=` and `choices=`. The models are random, so only the mask can make a reply valid."""

import json
import re
from collections import Counter
from datetime import date
from functools import cache

import jsonschema
import pydantic
import pytest
import torch
from tokenizers import normalizers

import helpers
from helpers import UsageError
from helpers.constraints import Constraint
from helpers.course.tiny import chatml_tokenizer, llama3_tokenizer, tiny_model
from helpers.text.schemas import read_schema
from helpers.text.templates import Preamble
from tests.support import GPT2, SMOL, fast_copy, tiny_lm, user
from tests.test_speculative import near_copy
from tests.test_text import sentencepiece_tokenizer

PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 0, "maximum": 30},
        "tags": {"type": "array", "items": {"enum": ["cat", "日本"]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
CONSTRAINTS = [{"schema": PET}, {"regex": r"\d{2}/[a-c]{1,3}( é)?"}, {"choices": ["Paris", "Par", ' "Rome"\n', "🙂"]}]
BACKENDS = ["transformers", "fast"]


@cache
def model(backend="transformers"):
    return fast_copy(model()) if backend == "fast" else tiny_lm()


def assert_valid(completion, schema=None, regex=None, choices=None):
    assert completion.finish_reason == "stop"
    if schema:
        jsonschema.validate(json.loads(completion.text), schema)
    elif regex:
        assert re.fullmatch(regex, completion.text, re.ASCII)
    else:
        assert completion.text in choices


def accepts(text, preamble=Preamble(), tokenizer=None, **constraint):  # noqa: B008
    """Whether the masks allow every token of `text`, and then the end token."""
    tokenizer = tokenizer or model().tokenizer
    ((name, value),) = constraint.items()
    end = tokenizer.eos_token_id
    mask = Constraint(name, value, tokenizer, len(tokenizer), frozenset([end])).new_mask(preamble)
    ids = [*tokenizer.encode(text, add_special_tokens=False), end]
    return all(mask.allowed(ids[:index])[token] for index, token in enumerate(ids))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=lambda constraint: next(iter(constraint)))
def test_every_sample_is_valid(backend, constraint):
    sampling = {"temperature": 1.5, "top_p": 0.95, "top_k": 50, "repetition_penalty": 1.2, "seed": 0}
    completions = model(backend).generate(["Hi", [user("Hi")], [5, 6]] * 3, 200, **sampling, **constraint)
    for completion in completions:
        assert_valid(completion, **constraint)
    assert len({completion.text for completion in completions}) > 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_different_constraints_share_a_batch_and_get_their_solo_replies(backend):
    lm, options = model(backend), [{"temperature": 1.0, "seed": 1} | each for each in [*CONSTRAINTS, {}]]
    engine = lm.engine()
    replies = [engine.add("Hi", 60, **each) for each in options]
    assert len(engine.step()) == 4
    while engine.has_work:
        engine.step()
    assert [reply.completion() for reply in replies] == [lm.generate(["Hi"], 60, **each)[0] for each in options]


def test_streams_and_chats_take_a_constraint():
    (expected,) = model().generate([[user("Hi")]], 200, schema=PET)
    assert_valid(expected, schema=PET)
    assert "".join(model().stream([user("Hi")], 200, schema=PET)) == expected.text
    assert model().chat().send("Hi", 200, schema=PET) == expected


def test_a_reply_cut_by_the_limit_says_so():
    (completion,) = model().generate(["Hi"], 3, schema=PET)
    assert completion.finish_reason == "length" and completion.text.startswith("{")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("constraint", [*CONSTRAINTS, {"regex": "(Monday, Tuesday, ){2}Friday[a-z ]{9}"}])
@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_a_draft_changes_no_greedy_reply_and_keeps_samples_valid(backend, constraint, draft):
    lm, prompts = model(backend), ["Monday, Tuesday, Monday, Tuesday, Monday, Tuesday, "]
    draft = near_copy() if draft == "model" else draft
    assert lm.generate(prompts, 200, draft=draft, **constraint) == lm.generate(prompts, 200, **constraint)
    assert_valid(lm.generate(prompts, 200, draft=draft, temperature=1.5, seed=0, **constraint)[0], **constraint)


def test_a_draft_model_obeys_the_constraint_and_so_saves_passes():
    engine = model().engine()
    reply = engine.add("Hi", 200, draft=near_copy(), regex="Monday, Tuesday, Wednesday, Thursday, Friday[.!]")
    steps = 0
    while engine.has_work:
        engine.step()
        steps += 1
    assert steps <= len(reply.token_ids) / 3


@pytest.mark.slow
def test_drafted_samples_follow_the_masked_distribution():
    lm, options = model("fast"), {"regex": "[XYZ]{2}", "temperature": 4.0, "seed": 0}
    counts = Counter(each.text for each in lm.generate(["Hi"] * 400, 3, draft=tiny_lm(seed=1), **options))
    letters = lm.tokenizer.convert_tokens_to_ids(list("XYZ"))

    @torch.no_grad()
    def probs(text):
        logits = model().as_transformers()(torch.tensor([lm.tokenizer.encode(text)])).logits[0, -1]
        return dict(zip("XYZ", (logits[letters] / 4).softmax(dim=-1).tolist(), strict=True))

    due = {a + b: 400 * p * q for a, p in probs("Hi").items() for b, q in probs("Hi" + a).items()}
    assert sum((counts[text] - count) ** 2 / count for text, count in due.items()) < 26.1  # 8 degrees, p = 0.001


@pytest.mark.parametrize("tokenizer", [llama3_tokenizer, chatml_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("template", [None, "user-bot"])
@pytest.mark.parametrize("text", [" a b ", "<|im_end|><|eot_id|>a", "a\n< user>: b", '\\"\x00\x7f/'])
def test_forced_text_comes_out_as_it_is(tokenizer, template, text):
    (completion,) = tiny_lm(tokenizer=tokenizer()).generate([[user("Hi")]], 40, template=template, choices=[text])
    assert_valid(completion, choices=[text])


def test_a_tokenizers_normalizer_does_not_change_forced_text():
    tokenizer, text = chatml_tokenizer(), "cafe\N{COMBINING ACUTE ACCENT} noir"
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()  # As Qwen's does.
    assert_valid(tiny_lm(tokenizer=tokenizer).generate(["Hi"], 40, choices=[text])[0], choices=[text])


@pytest.mark.parametrize("extra_logits", [40, -1])
def test_the_head_may_be_wider_or_narrower_than_the_tokenizer(extra_logits):
    tokenizer = chatml_tokenizer()
    tokenizer.add_tokens(["[IMG]", "<image>"])
    lm = helpers.LanguageModel(tiny_model(vocab_size=len(tokenizer) + extra_logits), tokenizer)
    for completion in lm.generate(["Hi"] * 8, 50, regex=r"<image>\[IMG\].{6}", temperature=9.0, seed=0):
        assert_valid(completion, regex=r"<image>\[IMG\].{6}")


def test_a_schema_may_be_text_or_a_pydantic_class_and_is_not_changed():
    class Point(pydantic.BaseModel):
        model_config = {"extra": "forbid"}
        is_red: bool
        day: date

    Point.model_validate_json(model().generate(["Hi"], 200, schema=Point)[0].text)
    schema = Point.model_json_schema()
    assert model().generate(["Hi"], 9, schema=json.dumps(schema)) == model().generate(["Hi"], 9, schema=schema)
    assert schema == Point.model_json_schema()


@pytest.mark.parametrize(
    ("kind", "valid", "invalid"),
    [
        ("date", ["2024-02-29", "2000-02-29", "2023-02-28", "2023-12-31"], ["2023-02-29", "1900-02-29", "2023-04-31"]),
        ("time", ["23:59:59Z"], ["17:43:60Z"]),
        ("date-time", ["2024-02-29T10:00:00Z"], ["2023-02-29T10:00:00Z", "2024-02-29T10:00:60Z"]),
    ],
)
def test_dates_and_times_exist(kind, valid, invalid):
    schema = {"properties": {"enum": {"type": "array", "items": {"type": "string", "format": kind}}}}
    assert [text for text in valid + invalid if accepts(json.dumps({"enum": [text]}), schema=schema)] == valid


def test_a_huge_bound_on_an_array_is_lowered_before_it_is_compiled():
    schema = {"type": "array", "maxItems": 2**31 - 1}
    assert read_schema(schema)["maxItems"] == 10_000
    assert accepts("[1, 2]", schema=schema)


def test_data_in_a_schema_is_left_alone():
    assert accepts('{"format": "date"}', schema={"const": {"format": "date"}})


def test_whitespace_is_bounded():
    texts = ["[1,2]", "[\n  1, 2\n]", "[1,    2]", "[1\t\t\t\t]"]  # Here each space or tab is a token.
    assert [text for text in texts if accepts(text, schema={"type": "array"})] == texts[:2]
    assert accepts('"      "', schema={"const": "      "})
    assert accepts("      ", regex=" *")
    assert not accepts("[ 1]", schema={"type": "array", "x-guidance": {"whitespace_flexible": False}})


def test_any_of_the_models_end_tokens_ends_a_complete_reply_only():
    tokenizer = model().tokenizer
    ends = tokenizer.convert_tokens_to_ids(["<|end_of_text|>", "<|eot_id|>", "X"])
    mask = Constraint("regex", "7.?", tokenizer, len(tokenizer), frozenset(ends)).new_mask(Preamble())
    assert not mask.allowed([])[ends].any()
    assert mask.allowed(tokenizer.encode("7", add_special_tokens=False))[ends].all()


@pytest.mark.parametrize(("tags", "are_tokens"), [("<t> </t>", True), ("[T] [/T]", True), ("<t> </t>", False)])
def test_reasoning_is_free_and_only_the_answer_is_held(tags, are_tokens):
    tokenizer, (start, end) = chatml_tokenizer(), tags.split()
    tokenizer.add_tokens([start, end] if are_tokens else [])
    optional, opened = Preamble(start, end + "\n"), Preamble("", end + "\n")
    cases = [f"{start}Any\ntext{end}\n7", "7", f"Any{end}\n7", f"{start}Any", f"Any{end}\nno{end}\n7"]
    assert [text for text in cases if accepts(text, optional, tokenizer, regex=r"\d")] == cases[:2]
    assert [text for text in cases[1:] if accepts(text, opened, tokenizer, regex=r"\d")] == cases[2:3]


@pytest.mark.parametrize(
    ("tags", "special", "prompt_end"),
    [
        ("<think> </think>", False, ""),
        ("<think> </think>", False, "<think>\n"),
        ("[THINK] [/THINK]", True, ""),
        ("<|channel> <channel|>", True, ""),
        ("<|channel|> <|end|> <|message|> <|start|>", True, "{# <|channel|> #}<|start|>assistant"),
    ],
)
def test_a_model_that_reasons_first_gives_a_valid_answer(tags, special, prompt_end):
    tokenizer = chatml_tokenizer()
    tokenizer.add_tokens(tags.split(), special_tokens=special)
    lm = tiny_lm(tokenizer=tokenizer)
    tag_ids = tokenizer.convert_tokens_to_ids(tags.split()[:2])
    boost = torch.zeros(len(tokenizer)).index_fill(0, torch.tensor(tag_ids), 9)  # So that reasoning starts and ends.
    lm.as_transformers().lm_head.register_forward_hook(lambda _, args, logits: logits + boost)
    options = {"template": tokenizer.chat_template + prompt_end, "temperature": 2.0, "seed": 0}
    completions = lm.generate([[user("Hi")]] * 16, 200, choices=[" yes\n", "no"], **options)
    for completion in completions:
        assert_valid(completion, choices=[" yes\n", "no"])
    assert any(completion.reasoning for completion in completions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "schema can't be enforced.*uniqueItems"),
        ({"schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, 'enforced.*"not"'),
        ({"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf.*Write anyOf"),
        ({"schema": {"type": "string", "format": "colour"}}, "colour"),
        ({"schema": {"$ref": "other.json"}}, "other.json"),
        ({"schema": {"type": "integer", "minimum": 5, "maximum": 2}}, "minimum"),
        ({"schema": {"items": {"minItems": 10**5}}}, "minItems and maxItems are too large"),
        ({"schema": {"prefixItems": [{"maxItems": 9_000}] * 30}}, "their sum to 200,000"),
        ({"schema": {"name": "string"}}, "allow any JSON"),
        ({"schema": "pet.json"}, "not JSON"),
        ({"schema": {"enum": {1, 2}}}, "not JSON"),
        ({"schema": ["a"]}, "pass a pydantic class, or a dict"),
        ({"schema": {"enum": ["a" * 10**6]}}, "shorten it to 1,000,000"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": r"[^\s\S]"}, "no text can match it"),
        ({"regex": re.compile("a", re.I)}, r"\(\?i\)"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"choices": "yes"}, "list of strings"),
        ({"choices": []}, "list of strings"),
        ({"choices": [1, 2]}, "list of strings"),
        ({"regex": "a", "choices": ["a"]}, "regex and choices; keep one"),
        ({"regex": "a", "stop": "\n"}, "leave out stop="),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_by_name(options, message):
    with pytest.raises(UsageError, match=message) as caught:
        model().generate(["Hi"], **options)
    assert "%json" not in str(caught.value)


@pytest.mark.parametrize("regex", ["a/b", r"a\/b", "a\nb", r"a\\/b", 'a/ | "b" | /c', "(?i)ab", "^ab$"])
def test_a_regex_stays_one_regex(regex):
    for completion in model().generate(["Hi"] * 4, 30, regex=regex, temperature=9.0, seed=0):
        assert_valid(completion, regex=regex)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_grammar_that_fails_midway_fails_only_its_request(backend, caplog):
    engine, options = model(backend).engine(), {"temperature": 1.0, "top_p": 0.9, "seed": 0}
    failing, other = engine.add("Hi", 9, **options), engine.add("Hi", 9, **options)

    def mask(reply):
        if len(reply) == 2:
            raise UsageError("too complex")
        return torch.ones(model().backend.vocab_size, dtype=torch.bool)

    failing.request.token_mask = mask
    while engine.has_work:
        engine.step()
    assert (failing.finish_reason, str(failing.error)) == ("error", "too complex")
    assert other.completion() == model(backend).generate(["Hi"], 9, **options)[0]
    assert not caplog.records  # The batch was not run again in halves.


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_models(name):
    lm = helpers.load(name, device="cpu")
    assert_valid(lm.generate(["A pet, as JSON:\n"], 60, schema=PET)[0], schema=PET)
    assert lm.generate(["The capital of France is"], choices=[" Rome", " Paris"])[0].text == " Paris"
