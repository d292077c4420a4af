"""Lesson 13's references against transformers' own generation and sampling rule, and its pictures' arithmetic."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator
from transformers.generation.utils import _speculative_sampling

from helpers.course.cached_model import CachedModel
from helpers.course.checks.speculative_decoding import cases, reference
from helpers.course.widgets.speculative_decoding import passes_of, speed_up
from helpers.decoding.drafts import prompt_lookup
from helpers.errors import UsageError
from tests.support import solo_generate, tiny_fast_lm, tiny_lm


def test_lookup_is_transformers_lookup_where_there_is_one_match():
    theirs = PromptLookupCandidateGenerator(num_output_tokens=4, max_matching_ngram_size=3, max_length=99)
    for start in range(8):
        tokens = [*range(10), *range(start, start + 3)]
        candidates, _ = theirs.get_candidates(torch.tensor([tokens]))
        assert tokens + prompt_lookup(tokens, 3, 4) == candidates[0].tolist()


def test_any_draft_gives_transformers_greedy_reply():
    exercise = cases.GENERATE_WITH_DRAFTS
    for prompt, limit, stop_ids, guesses in exercise.cases():
        reply = exercise.run(reference.generate_with_drafts, prompt, limit, stop_ids, guesses)["result"]
        assert reply == solo_generate(cases.BACKEND.model, prompt, limit, stop_ids or {-1})


def test_the_fast_decoder_rolls_back_too_and_the_picture_accounts_for_each_pass():
    prompt, rng, drafts = [3, 7, 5], random.Random(0), []
    expected = solo_generate(tiny_lm().as_transformers(), prompt, 30, {-1})

    def propose(tokens):
        drafts.append([token if rng.random() < 0.7 else 0 for token in expected[len(tokens) - len(prompt) :][:4]])
        return drafts[-1]

    model = CachedModel(tiny_fast_lm().backend)
    assert reference.generate_with_drafts(model, prompt, 30, set(), propose) == expected
    passes = passes_of(expected, drafts)
    assert [token for each in passes for token in each.accepted + each.own] == expected
    assert len(passes) == len(model.fed) < 30 and any(each.rejected for each in passes)


def test_verify_sampled_is_transformers_rule_on_the_same_dice():
    def note(seen, probs, num_samples=None):
        seen.append(probs.flatten())
        return torch.zeros(1, 1, dtype=torch.long) if num_samples else 0

    for draft, drafted, target, dice in filter(lambda case: case[0], cases.VERIFY_SAMPLED.cases("test")):
        ours, theirs = [], []
        with (
            mock.patch("torch.rand_like", return_value=torch.tensor(dice)),
            mock.patch("torch.multinomial", partial(note, theirs)),
        ):
            tokens, _ = _speculative_sampling(
                torch.tensor([draft]), drafted.log()[None], len(draft), target.log()[None]
            )
        assert reference.verify_sampled(draft, drafted, target, dice, partial(note, ours)) == tokens[0].tolist()
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_the_plotted_speed_up_is_what_simulated_drafts_give():
    rng = random.Random(0)
    drafts = ([int(rng.random() > 0.7) for _ in range(3)] for _ in range(5000))
    settled = sum(len(reference.verify_greedy(draft, [0] * 4)) for draft in drafts) / 5000
    assert speed_up(0.7, 3, token_cost=0.1) == pytest.approx(settled / 1.3, rel=0.03)


def test_a_cached_model_refuses_a_count_to_remove_and_logits_that_it_lacks():
    model = CachedModel(cases.BACKEND)
    with pytest.raises(UsageError, match="tokens to keep"):
        model.crop(-2)
    with pytest.raises(UsageError, match="2 ids and last=3"):
        model.feed([1, 2], last=3)
