"""OpenAI's penalties and `logit_bias`, `ignore_eos` and the end token, against transformers."""

from collections import Counter
from fractions import Fraction

import pytest
import torch
from transformers import SequenceBiasLogitsProcessor

from helpers import UsageError
from tests.support import solo_generate
from tests.test_engine import drain
from tests.test_scoring import BACKENDS, all_logprobs, pair

PROMPT = [5, 6, 7, 8] * 3
FAVOURED = {5: 12, 6: 12, 7: 12, 8: 12}
"""With this bias a reply repeats the prompt's tokens, so that the penalties matter and drafts are found."""


def plain_loop(model, frequency, presence, allowed=None):
    reply = []
    for _ in range(24):
        scores = all_logprobs(model, PROMPT + reply)[-1]
        for token, bias in FAVOURED.items():
            scores[token] += bias
        for token, count in Counter(reply).items():
            scores[token] -= count * frequency + presence
        reply.append(max(allowed or range(len(scores)), key=scores.tolist().__getitem__))
    return reply


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("draft", [None, "lookup", "itself"])
def test_penalties_count_the_replys_own_tokens(backend, draft):
    lm, model = pair(backend)
    penalties, engine = [(0, 0), (0.6, 0), (0, 2), (2, -1)], lm.engine()
    options = {"logit_bias": FAVOURED, "ignore_eos": True, "draft": lm if draft == "itself" else draft}
    replies = [engine.add(PROMPT, 24, frequency_penalty=f, presence_penalty=p, **options) for f, p in penalties]
    drain(engine)
    assert [reply.token_ids for reply in replies] == [plain_loop(model, *each) for each in penalties]
    assert len({tuple(reply.token_ids) for reply in replies}) == len(penalties)


def test_no_bias_lifts_a_mask():
    lm, model = pair("fast")
    engine = lm.engine()
    reply = engine.add(PROMPT, 24, frequency_penalty=2, logit_bias=FAVOURED | {9: 100})
    reply.request.token_mask = lambda reply: torch.isin(torch.arange(lm.backend.vocab_size), torch.tensor([6, 7, 30]))
    drain(engine)
    assert reply.token_ids == plain_loop(model, 2, 0, allowed=[6, 7, 30])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bias_is_transformers_sequence_bias_and_changes_no_logprob(backend):
    lm, model = pair(backend)
    plain = lm.generate([PROMPT], 12)[0].token_ids
    bias = {plain[0]: -100.0, 30: 9.0, 31: 8.5}
    options = {"logit_bias": {str(token): value for token, value in bias.items()}, "repetition_penalty": 1.7}
    (biased,) = lm.generate([PROMPT], 12, logprobs=0, frequency_penalty=0, **options)
    sequence_bias = [[[token], value] for token, value in bias.items()]
    expected = solo_generate(model, PROMPT, 12, lm.backend.end_ids, sequence_bias=sequence_bias, repetition_penalty=1.7)
    assert biased.token_ids == expected != plain
    table = all_logprobs(model, PROMPT + expected)[len(PROMPT) - 1 : -1]
    assert [each.logprob for each in biased.logprobs] == pytest.approx(table[range(12), expected].tolist(), abs=1e-3)
    scores = SequenceBiasLogitsProcessor(sequence_bias)(torch.tensor([PROMPT]), table[:1])
    assert lm.generate([PROMPT], 1, logit_bias=bias)[0].token_ids == [scores.argmax()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frequency_penalty": 2.1}, "frequency_penalty is 2.1; pass a number from -2 to 2"),
        ({"frequency_penalty": 10**400}, "from -2 to 2"),
        ({"presence_penalty": True}, "presence_penalty is True"),
        ({"presence_penalty": float("nan")}, "presence_penalty is nan"),
        ({"logit_bias": [1]}, "token id: number"),
        ({"logit_bias": {"Paris": 1}}, "the key 'Paris'"),
        ({"logit_bias": {-1: 1}}, "the key -1"),
        ({"logit_bias": {True: 1}}, "the key True"),
        ({"logit_bias": {"²": 1}}, "the key '²'"),
        ({"logit_bias": {"7": -101}}, r"logit_bias\[7\] is -101"),
        ({"logit_bias": {"999999": 1}}, "logit_bias holds token 999999"),
        ({"ignore_eos": "no"}, "ignore_eos is 'no'"),
        ({"ignore_eos": True, "regex": "a"}, "leave out ignore_eos"),
        ({"prompt_logprobs": True}, "prompt_logprobs is True"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_setting_is_refused_by_name(options, message):
    with pytest.raises(UsageError, match=message):
        pair("fast")[0].engine().add("Hi", **options)


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_an_extreme_setting_that_is_accepted_gives_a_reply(draft):
    huge, tiny = [10**400, 1e300, 1e38], [5e-324, 1e-44, Fraction(1, 10**400)]
    settings = [{"temperature": value, "top_k": 3} for value in [*huge, *tiny, True]]
    settings += [{"temperature": 1e-6, "repetition_penalty": value} for value in [*huge, *tiny, True]]
    settings += [{"temperature": t, name: value} for t in (1, 1e38) for name in ("top_p", "min_p") for value in tiny]
    settings += [{"temperature": 1, "top_k": 10**400, "seed": -(10**400), "stop_ids": [10**400]}]
    engine = pair("fast")[0].engine()
    replies = [engine.add(PROMPT, 2, draft=draft, logit_bias={5: 100, 6: -100}, **each) for each in settings]
    for reply in replies:
        reply.request.token_mask = lambda reply: torch.arange(engine._engine.backend.vocab_size) != 7
    drain(engine)
    assert [each for each, reply in zip(settings, replies, strict=True) if reply.error] == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_end_token_is_reported_or_with_ignore_eos_is_generated(backend):
    lm, model = pair(backend)
    end = lm.tokenizer.eos_token_id

    def reply(**options):
        return lm.generate([PROMPT], 3, logit_bias={end: 100}, **options)[0]

    ended = reply(logprobs=1)
    assert (ended.token_ids, ended.logprobs, ended.end_token.token_id) == ([], [], end)
    assert ended.end_token.logprob == pytest.approx(float(all_logprobs(model, PROMPT)[-1, end]), abs=1e-3)
    assert reply().end_token == (end, None, None)
    ignored = reply(ignore_eos=True)
    assert (ignored.token_ids, ignored.text, ignored.finish_reason, ignored.end_token) == (
        [end] * 3,
        "",
        "length",
        None,
    )
    for stops in [{"stop_ids": [end]}, {"stop": lm.tokenizer.eos_token}]:
        assert reply(ignore_eos=True, **stops) == ended
