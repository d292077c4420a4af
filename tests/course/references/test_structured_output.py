"""Lesson 18's machines and references against the `regex` package and llguidance."""

import random
from itertools import product

import pytest
import regex
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import AutoTokenizer

from helpers.course import demo
from helpers.course.checks.structured_output import reference
from helpers.course.structured_output.machines import machine_for
from helpers.course.structured_output.vocabulary import token_texts
from helpers.errors import UsageError

ORDER = '\\{\n  "item": "[A-Za-z ]{1,30}",\n  "count": [1-9][0-9]{0,3}\n\\}'
SMALL_PATTERNS = ["(ab)+c?", "a|ab|abcb", "[ab]{2,3}c{2}", "(a*b?)*c", "(a|bc){0,2}[^a]", "a(|b).", r"\w[b-c]+a"]


@pytest.mark.parametrize("pattern", SMALL_PATTERNS)
def test_a_walk_is_a_partial_match_and_an_accepting_state_is_a_whole_one(pattern):
    machine = machine_for(pattern)
    for text in ("".join(letters) for length in range(7) for letters in product("abc", repeat=length)):
        state = reference.walk(machine, 0, text)
        assert (state is not None) == bool(regex.fullmatch(pattern, text, partial=True)), text
        assert (state in machine.accepting) == bool(regex.fullmatch(pattern, text)), text


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(a", "not a regular expression"),
        ("^a", r"can't use \^"),
        ("a+?", r"can't use \?"),
        ("(?:a)", r"can't use \?"),
        ("a{2,}", "can't use {"),
        (r"(a)\1", r"can't use \\1"),
        ("São", "only printable ASCII"),
        ("[ab]*a[ab]{12}", "over 2,000 states"),
    ],
)
def test_a_pattern_that_makes_no_machine_is_refused(pattern, cause):
    with pytest.raises(UsageError, match=cause):
        machine_for(pattern)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(demo.MODEL)


@pytest.fixture(scope="module")
def vocab(tokenizer):
    return token_texts(tokenizer)


@pytest.fixture(scope="module")
def matcher_for(tokenizer):
    tokens = from_tokenizer(tokenizer)
    return lambda pattern: LLMatcher(tokens, LLMatcher.grammar_from_regex(pattern))


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [ORDER, "(ha){1,4}!?", "yes|no|none"])
def test_each_mask_of_a_random_reply_is_llguidances(pattern, tokenizer, vocab, matcher_for):
    machine, matcher, rng = machine_for(pattern), matcher_for(pattern), random.Random(0)
    state, token, compared = 0, None, 0
    while token != tokenizer.eos_token_id:
        ours = reference.token_mask(machine, state, vocab, tokenizer.eos_token_id)
        theirs = torch.tensor(list(matcher.compute_logit_bias())).bool()
        if matcher.compute_ff_tokens():  # llguidance then allows only the first forced token.
            assert ours[theirs].all()
        else:
            assert torch.equal(ours, theirs)
            compared += 1
        token = rng.choice(theirs.nonzero().flatten().tolist())
        assert matcher.consume_token(token)
        state = reference.walk(machine, state, vocab[token])
    assert compared >= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern", [r"The capital of Peru is [A-Z][a-z]+\.", r'\{"count": [0-9]+\}', r'\{"ok": (true|false)\}', "no|none"]
)
def test_the_forced_text_and_tokens_are_llguidances(pattern, tokenizer, vocab, matcher_for):
    machine, matcher = machine_for(pattern), matcher_for(pattern)
    assert reference.forced_text(machine, 0) == matcher.compute_ff_bytes().decode() != ""
    assert reference.forced_tokens(machine, 0, vocab, tokenizer.encode) == matcher.compute_ff_tokens()
