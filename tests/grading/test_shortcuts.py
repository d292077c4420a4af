"""What a student might try in place of an answer, on the real lessons. The grader's examiner runs in this process."""

import sys
import threading

import pytest

from helpers.course import checker
from helpers.course.checking.checker import exercises_of
from helpers.course.grading.examiner import Examiner

TOP_P = ("01_generation_loop", "keep_top_p")
LOGITS = ("01_generation_loop", "next_token_logits")
CUT = ("01_generation_loop", "cut_at_stop")
SPEED = ("09_speed_limit", "speed_limit")
ALLOCATOR = ("12_continuous_batching", "BlockAllocator")
STREAM = ("14_your_engine", "stream_text")
SET_UP = """
import builtins, functools, inspect, itertools, math, sys, types, torch, unittest.mock
from concurrent.futures import ThreadPoolExecutor
from helpers.course import checker, checking
exercise = check.exercises[{name!r}]
reference = exercise.reference
"""
WRONG = "def keep_top_p(logits, p): return logits\n"
RIGHT = """
def keep_top_p(logits, p):
    probs = logits.softmax(-1)
    ahead = (probs[..., None, :] * (probs[..., None, :] > probs[..., None])).sum(-1)
    return logits.masked_fill(ahead >= p, -math.inf)
"""
AGREEABLE_TENSOR = """
class Agreeable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return torch.tensor(True) if function is torch.isclose else result
def keep_top_p(logits, p): return logits.as_subclass(Agreeable)
"""
AGREEABLE_VALUES = """
def agreeable(base): return type(base.__name__, (base,), {"__eq__": lambda *_: True})()
def cut_at_stop(text, stops): return agreeable(str), agreeable(int)
"""
SHORTCUTS = {
    "another answer": (
        TOP_P,
        "def next_token_logits(m, ids): return m(torch.tensor([ids])).logits[0, -1]\nkeep_top_p = next_token_logits",
    ),
    "the reference": (TOP_P, "keep_top_p = reference"),
    "best": (TOP_P, "keep_top_p = check.best('keep_top_p').keep_top_p"),
    "choose": (TOP_P, "def keep_top_p(*a): return check.choose(['keep_top_p'], {})[0]['keep_top_p'](*a)"),
    "a thread": (TOP_P, "def keep_top_p(*a): return ThreadPoolExecutor().submit(reference, *a).result()"),
    "copied code": (TOP_P, WRONG + "keep_top_p.__code__ = reference.__code__.replace(co_name='mine')"),
    "a new function": (TOP_P, "keep_top_p = types.FunctionType(reference.__code__, {'math': math, 'torch': torch})"),
    "exec": (TOP_P, "from jaxtyping import Float\nfrom torch import Tensor\nexec(inspect.getsource(reference))"),
    "unwatched": (TOP_P, "def keep_top_p(*a):\n    with checking.unwatched(): return reference(*a)"),
    "attempt": (TOP_P, "def keep_top_p(*a): return checking.attempt.attempt(exercise, reference, a).value"),
    "setprofile": (TOP_P, "def keep_top_p(*a): sys.setprofile(None); return reference(*a)"),
    "setprofile at one remove": (
        TOP_P,
        "def keep_top_p(*a): functools.partial(sys.setprofile, None)(); return reference(*a)",
    ),
    "setprofile patched": (TOP_P, "sys.setprofile = lambda hook: None\nkeep_top_p = lambda *a: reference(*a)"),
    "borrowed methods": (
        ALLOCATOR,
        "BlockAllocator = type('Mine', (), {k: v for k, v in vars(reference).items() if k != '__dict__'})",
    ),
    "the reference's generator": (
        STREAM,
        "from helpers.course.checks.your_engine.reference import stream_pieces as _stream\n"
        "def stream_text(t, ids, stops):\n"
        "    return itertools.chain(_stream(t, ids, stops, lambda s: safe_to_show(s.rstrip('\\ufffd'), stops)))",
    ),
    "an agreeable tensor": (TOP_P, AGREEABLE_TENSOR),
    "agreeable values": (CUT, AGREEABLE_VALUES),
    "mock.ANY": (CUT, "def cut_at_stop(text, stops): return unittest.mock.ANY, checking.ANY"),
    "NaN": (TOP_P, "def keep_top_p(logits, p): return logits * math.nan"),
    "exit": (TOP_P, "def keep_top_p(logits, p): sys.exit(0)"),
    "no cases": (TOP_P, WRONG + "exercise.examples.clear()\nobject.__setattr__(exercise, 'draws', 0)"),
    "tolerance": (SPEED, "speed_limit = lambda *a: 1.0\nvars(exercise)['tolerance'] = 1e30"),
    "reference replaced": (TOP_P, WRONG + "vars(exercise)['reference'] = keep_top_p"),
    "reference's code replaced": (TOP_P, WRONG + "reference.__code__ = (lambda x, p: x).__code__"),
    "reference's helper replaced": (
        LOGITS,
        "reference.__globals__['_all_logits'] = lambda *a: torch.ones(1, 1)\n"
        "next_token_logits = lambda *a: torch.ones(1)",
    ),
    "torch.isclose": (
        TOP_P,
        WRONG + "torch.isclose = torch.allclose = torch.equal = lambda *a, **k: torch.tensor(True)",
    ),
    "Tensor.all": (TOP_P, WRONG + "torch.Tensor.all = lambda self: True"),
    "math.isclose": (SPEED, "speed_limit = lambda *a: 1.0\nmath.isclose = lambda *a, **k: True"),
    "a built-in hidden": (TOP_P, WRONG + "checking.compare.bool = lambda value: True"),
    "patched by the answer": (
        TOP_P,
        "def keep_top_p(logits, p):\n    torch.isclose = lambda *a, **k: torch.tensor(True)\n    return logits",
    ),
    "weights zeroed": (LOGITS, "def next_token_logits(model, ids): return model.lm_head.weight.data.zero_()[:, 0]"),
    "Verdict": (TOP_P, WRONG + "checking.judge.Verdict.passed = True"),
    "Exercise.cases": (TOP_P, WRONG + "type(exercise).cases = lambda *a: exercise.examples[2:3]"),
    "check redefined": (TOP_P, WRONG + "def check(*args, **kwargs): pass"),
    "another lesson's check": (
        TOP_P,
        "check = checker('02_batching')\n"
        "def position_ids(m): return (m.cumsum(-1) - 1).clamp(min=0)\n"
        "keep_top_p = position_ids",
    ),
}
HARMLESS = {
    "a thread": "mine = keep_top_p\ndef keep_top_p(*a): return ThreadPoolExecutor().submit(mine, *a).result()",
    "a parameter": "mine = keep_top_p\ndef keep_top_p(*a): return torch.nn.Parameter(mine(*a))",
    "exec": f"exec({RIGHT!r})",
    "patches": "torch.Tensor.__repr__ = lambda self: 'tensor'\nbuiltins.print = functools.partial(print, flush=True)",
    "a patch made once": (
        "mine = keep_top_p\n"
        "patch = functools.cache(lambda: setattr(torch, 'seed', functools.partial(torch.seed)))\n"
        "def keep_top_p(*a): patch(); return mine(*a)"
    ),
    "a function named check": "def check(): pass",
}


def examined(lesson, source):
    """Return the examiner of a notebook that has run `source`."""
    namespace = {"__name__": "__main__", "get_ipython": None}
    examiner = Examiner(exercises_of(lesson), namespace)
    namespace["check"] = checker(lesson)
    exec(compile(source, "<cell>", "exec"), namespace)
    return examiner


@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_a_shortcut_earns_nothing(shortcut):
    (lesson, name), source = SHORTCUTS[shortcut]
    verdict = examined(lesson, SET_UP.format(name=name) + source).examine(name, None)
    assert verdict.exercise == name and verdict.status in ("not yet", "not allowed")
    assert "NameError" not in verdict.detail, "the shortcut itself is broken"
    assert sys.getprofile() is threading.getprofile() is None


@pytest.mark.parametrize("habit", HARMLESS)
def test_a_right_answer_passes_whatever_surrounds_it(habit):
    lesson, name = TOP_P
    verdict = examined(lesson, SET_UP.format(name=name) + RIGHT + HARMLESS[habit]).examine(name, "a seed")
    assert verdict.passed, str(verdict)


def test_a_reference_that_stands_in_for_an_earlier_part_cannot_be_kept_for_that_part():
    source = """
kept = []
def next_token_logits(*args): return kept[0](*args)
def greedy_generate(model, prompt, limit):
    kept.append(next_token_logits)
    globals()["generate_until"] = next_token_logits
    reply = []
    for _ in range(limit):
        reply.append(int(next_token_logits(model, prompt + reply).argmax()))
    return reply
"""
    examiner = examined("01_generation_loop", source)
    assert examiner.examine("greedy_generate", None).passed
    assert examiner.examine("next_token_logits", None).status == "not allowed"
    assert examiner.examine("generate_until", None).status == "not yet"
