"""Lesson 17's references and demos, against transformers, the library and closed forms."""

import math
import random
from collections import Counter

import pytest
import torch

import helpers
from helpers.course import tiny
from helpers.course.checks.scoring.reference import (
    gate,
    paired_interval,
    perplexity,
    split_at_join,
    token_logprobs,
    windowed_logprobs,
)
from helpers.course.scoring import Question, choice_logprobs, quiz
from helpers.course.widgets.scoring import chance_of_no_loss, simulated_marks

IDS = [3, 7, 1, 8, 2, 9, 4, 6, 5, 11, 30]


def logits_of(ids):
    return tiny.model()(torch.tensor([ids])).logits[0]


def transformers_loss(ids, unscored=0):
    labels = [-100] * unscored + ids[unscored:]
    return tiny.model()(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()


def test_perplexity_is_e_to_the_power_of_transformers_loss_however_the_text_is_cut():
    logprobs = token_logprobs(logits_of(IDS), IDS)
    assert perplexity(list(logprobs.split([1, 9]))) == pytest.approx(math.exp(transformers_loss(IDS)), rel=1e-4)


@pytest.mark.parametrize(("window", "stride"), [(2, 1), (4, 2), (5, 4), (6, 1), (11, 3), (20, 19)])
def test_each_token_gets_transformers_loss_in_the_first_window_that_holds_it(window, stride):
    expected = []
    for position in range(1, len(IDS)):
        start = next(start for start in range(0, len(IDS), stride) if position < start + window)
        expected.append(-transformers_loss(IDS[start : position + 1], unscored=position - start))
    assert windowed_logprobs(logits_of, IDS, window, stride).tolist() == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def lm():
    tokenizer = tiny.llama3_tokenizer()
    return helpers.load(tiny.tiny_model(vocab_size=len(tokenizer)), tokenizer=tokenizer, fast=True)


def splitter(lm):
    return lambda prompt, choice: split_at_join(lm.tokenizer.encode, prompt, choice)


def test_every_join_is_split_as_lm_score_splits_it(lm):
    text, spanned = "The capital of France is Paris.", 0
    for join in range(1, len(text)):
        context, scored = splitter(lm)(text[:join], text[join:])
        assert scored == lm.score(text[:join], [text[join:]])[0].token_ids
        spanned += context != lm.tokenizer.encode(text[:join])
    assert spanned


def test_a_quiz_in_one_batch_gets_the_logprobs_of_lm_score(lm):
    questions = [Question("The capital is", [" a", " Ulaanbaatar", " Lima"], 1), Question("One,", [" two", " 345"], 0)]
    for question, result in zip(questions, choice_logprobs(lm, questions, splitter(lm)), strict=True):
        scores = lm.score(question.prompt, question.choices)
        assert result == [pytest.approx(score.logprobs, abs=1e-3) for score in scores]


def test_choices_with_different_contexts_are_refused(lm):
    with pytest.raises(helpers.UsageError, match="different contexts"):
        choice_logprobs(lm, [Question("a", ["b", "cc"], 0)], lambda _, choice: ([1] * len(choice), [2]))


def test_the_quiz_has_200_different_questions_and_no_favoured_position():
    questions = quiz()
    assert len({question.prompt for question in questions}) == 200
    assert all(len(set(question.choices)) == 4 for question in questions)
    assert all(35 <= count <= 65 for count in Counter(question.right for question in questions).values())
    france = next(question for question in questions if question.prompt == "The capital of France is ")
    assert france.choices[france.right] == "Paris"


def test_the_interval_of_marks_has_its_closed_form():
    lost, gained, count = 18, 4, 200
    old = [1.0] * lost + [0.0] * (count - lost)
    new = [0.0] * (count - gained) + [1.0] * gained
    error = math.sqrt((lost + gained - (lost - gained) ** 2 / count) / (count * (count - 1)))
    assert paired_interval(old, new) == pytest.approx((-0.07 - 2 * error, -0.07 + 2 * error))


def test_19_intervals_in_20_hold_the_truth_and_a_model_on_the_line_seldom_passes():
    rng = random.Random(0)
    quizzes = [simulated_marks(-0.02, 200, rng) for _ in range(500)]
    held = sum(low < -0.02 < high for low, high in (paired_interval(*marks) for marks in quizzes))
    assert 460 <= held <= 490
    assert sum(gate(*marks, 0.02) == "pass" for marks in quizzes) <= 25


def test_the_explorers_chance_is_the_binomial_one_when_no_question_ties():
    expected = sum(math.comb(20, wins) * 0.4**wins * 0.6 ** (20 - wins) for wins in range(10, 21))
    assert chance_of_no_loss(0.4, 0.6, 20) == pytest.approx(expected)
    assert chance_of_no_loss(0, 0.05, 20) == pytest.approx(0.95**20)
