"""Keyword options that travel through **options, where no signature shows them. Calling is the only test of these."""

import re

import helpers
from tests.released.support import files_in, pack, write_json
from tests.released.tiny import save_tiny

LOADING = {"quant": None, "device": "cpu", "dtype": "bfloat16"}
QUESTION = [{"role": "user", "content": "Hello"}]


def record(release, scratch):
    model = save_tiny(scratch / "model")
    pack(files_in(model), release / "model.zip")
    lm = helpers.load(model, device="cpu")
    greedy = lm.generate([QUESTION], max_new_tokens=24)[0]
    sampled = {"temperature": 1.5, "seed": 1}
    cases = [
        {},
        sampled,
        sampled | {"top_k": 3},
        sampled | {"top_p": 0.3},
        sampled | {"min_p": 0.5},
        {"repetition_penalty": 5.0},
        {"stop": [re.findall("[a-z]{2,}", greedy.text)[-1]]},
        {"stop_ids": [greedy.token_ids[3]]},
        {"draft": "lookup"},
    ]
    generating = [{"options": options, "replies": replies(lm, options)} for options in cases]
    loading = {
        "helpers.diagnose": LOADING | {"adapter": None},
        "helpers.merge_adapter": LOADING,
        "helpers.course.demo.load": LOADING | {"adapter": None, "fast": False},
    }
    write_json(release / "options.json", {"generating": generating, "loading": loading})


def replies(lm, options):
    return {
        "lm.generate": lm.generate([QUESTION], 24, **options)[0].text,
        "lm.stream": "".join(lm.stream(QUESTION, 24, **options)),
        "chat.send": lm.chat().send("Hello", 24, **options).text,
        "chat.stream": "".join(lm.chat().stream("Hello", 24, **options)),
    }
