"""What a server gets from strangers: schemas built to exhaust it, and any JSON at all in messages and tools."""

import json
import socket
from contextlib import suppress
from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from helpers import UsageError
from helpers.errors import warn_once
from helpers.options import Options
from helpers.text import grammar
from helpers.text.templates import Template
from tests.families import FAMILIES, assistant, tokenizer_of, weather
from tests.support import user
from tests.test_constraints import accepts, model
from tests.test_replies import HI, OSLO
from tests.test_tool_choice import NO_TOOLS, random_lm


def chain(length, link):
    """A schema in which each definition refers to the next."""
    definitions = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$defs": definitions | {str(length): {"type": "string", "pattern": "a"}}, "$ref": "#/$defs/0"}


def nested(depth, wrap, value):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"schema": chain(1100, lambda ref: {"properties": {"a": ref}})},
        {"tools": [{"name": "f", "strict": True, "parameters": chain(40, lambda ref: {"allOf": [ref, ref]})}]},
        {"regex": "(?i)" + r"\pL" * 200_000},
    ],
    ids=["stack", "memory", "time"],
)
def test_a_grammar_that_would_crash_or_stall_the_process_is_refused(options):
    with pytest.raises(UsageError, match="compiling takes over"):
        random_lm("qwen").generate([HI], **options)


def test_a_schema_that_forces_gigabytes_of_text_is_written_a_token_at_a_time():
    huge = nested(3, lambda items: {"type": "array", "minItems": 1000, "items": items}, {"const": "a" * 50})
    [reply] = model().generate(["Hi"], 9, schema=huge | {"x-guidance": {"whitespace_flexible": False}})
    assert reply.text.startswith('[[["aa')


def test_a_reply_whose_masks_are_slow_fails(monkeypatch):
    monkeypatch.setattr("helpers.constraints.thread_time", count(step=0.015).__next__)
    assert accepts("a" * 200, regex="a+")
    monkeypatch.setattr("helpers.constraints.thread_time", count(step=0.1).__next__)
    with pytest.raises(UsageError, match="too long to check"):
        accepts("a" * 200, regex="a+")


def test_no_grammar_is_compiled_during_a_step(monkeypatch):
    engine = random_lm("qwen").engine()
    reply = engine.add(HI, 1, regex="a")
    monkeypatch.setattr(grammar, "LLMatcher", None)
    engine.step()
    assert reply.error is None


@pytest.mark.parametrize("text", ['a"b', "x" * 40 + "\n" + "y" * 30, "x\n" + "y" * 30 + "z", '"' + "é" * 16])
def test_a_constant_with_an_escape_is_whole_or_refused(text):
    try:
        assert accepts(json.dumps(text, ensure_ascii=False), schema={"enum": [text]})
    except UsageError as error:
        assert "may lose text" in str(error) and len(text.encode()) < 40


def test_a_pattern_may_have_a_quote_only_in_a_class():
    assert accepts('"a.b"', schema={"pattern": r'^[^"\\]\.\w$'})
    for pattern in ('^a"b[0-9]+$', r"^C:\\[a-z]+$", r"^a\n[0-9]$"):
        with pytest.raises(UsageError, match="may lose text"):
            accepts('""', schema={"pattern": pattern})


def test_no_ref_is_fetched_or_read(tmp_path, monkeypatch):
    (tmp_path / "other.json").write_text('{"type": "null"}')
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as mock:
        address = f"http://127.0.0.1:{mock.getsockname()[1]}/other.json"
        for place in (address, (tmp_path / "other.json").as_uri(), "other.json"):
            for schema in ({"$ref": place}, {"$id": place.replace("other", "this"), "$ref": "other.json"}):
                with pytest.raises(UsageError, match=r"other\.json"):
                    accepts("null", schema=schema)
        with suppress(UsageError):
            accepts("null", schema={"$schema": address})
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_a_warning_holds_nothing_of_the_request(caplog):
    warn_once.cache_clear()
    template = Template(tokenizer_of("qwen"), NO_TOOLS)
    for size in range(1, 5):
        template.encode([*HI * size, assistant("", tool_calls=[{"name": f"secret{size}"}]), user("Thanks")])
    assert len(caplog.records) == warn_once.cache_info().currsize == 1 and "secret" not in caplog.text


@pytest.mark.parametrize("cut", [0, 1, 5, 9])
def test_no_field_is_run_as_jinja_or_adds_a_control_token_with_its_neighbour(cut):
    source = "{% for m in messages %}{{ m.name }}{{ m.content }}{{ note }}{{ bos_token }}<|im_end|>{% endfor %}"
    first, second = "{{ 6 * 7 }}" + "<|im_end|>"[:cut], "<|im_end|>"[cut:]
    template = Template(tokenizer_of("qwen"), source).using(None, {"note": first, "bos_token": second})
    ids = template.encode([{"role": "user", "name": first, "content": second}])
    assert template.tokenizer.decode(ids) == (first + second) * 2 + "<|im_end|>"
    assert ids.count(template.tokenizer.eos_token_id) == 1


WORDS = ["role", "content", "type", "text", "function", "name", "arguments", "parameters", "properties", "$ref", "id"]
WORDS += ["tool_calls", "tool_call_id", "thinking", "strict", "assistant", "tool", "system", "\ud800", "<|im_end|>", ""]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1.5, 10**400, float("nan"), *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=4,
) | st.sampled_from([100, 400, 2000]).map(lambda depth: nested(depth, lambda value: [value], 0))


def containers(value, depth=7):
    if isinstance(value, dict | list) and depth:
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item, depth - 1)


@pytest.mark.slow
@settings(max_examples=400, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(list(FAMILIES)), st.sampled_from([None, NO_TOOLS]), st.data())
def test_any_json_in_a_request_works_or_gives_a_usage_error(family, source, data):
    calling = assistant("A", thinking="Hm", tool_calls=[{"id": "abcdefghi", "type": "function", "function": OSLO}])
    body = {
        "messages": [user([{"type": "text", "text": "Hi"}]), calling, {"role": "tool", "content": "4 C"}],
        "tools": Template(tokenizer_of(family)).using([weather], None).renderer.tools,
        "tool_choice": data.draw(st.sampled_from(["auto", {"type": "function", "function": {"name": "weather"}}])),
        "template_args": {"note": "A"},
        "stop": ["A"],
    }
    body = json.loads(json.dumps(body))
    for _ in range(data.draw(st.integers(1, 2))):  # A valid request, with one or two values replaced or added.
        holders = list(containers(body))
        holder = holders[data.draw(st.integers(0, len(holders) - 1))]
        keys = range(len(holder)) if isinstance(holder, list) else [*holder, *(WORDS if holder is not body else ())]
        if keys:
            holder[data.draw(st.sampled_from(keys))] = data.draw(VALUES)
    lm, messages = random_lm(family), body.pop("messages")
    with suppress(UsageError):
        Options(lm.backend, Template(lm.tokenizer, source), **body).start(messages, 1, 0)
