"""Generated requests never get a 5xx: schemathesis's, from /openapi.json, and mixtures of values that are accepted."""

import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.families import tokenizer_of
from tests.serve.support import served
from tests.serve.test_replies import WEATHER
from tests.support import fast_copy, tiny_lm, user

pytestmark = pytest.mark.slow
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
EXTREMES = {
    "temperature": [0, 1e-300, 1e-6, 1, 1e30, 1e300, 10**400],
    "top_k": [-1, 1, 10**30],
    "top_p": [1e-300, 0.5, 1],
    "min_p": [0, 1e-320, 1],
    "repetition_penalty": [1e-300, 1e-30, 1.1, 1e38, 1e300],
    "frequency_penalty": [-2, 2],
    "presence_penalty": [-2, 2],
    "logit_bias": [{"0": 100}, {"256": 100, "1": -100}],
    "seed": [-(10**30), 0],
    "n": [1, 3],
    "stop": ["a", ["<|im_end|>", "\0"]],
    "stop_ids": [[-1], [10**30], [65]],
    "ignore_eos": [True],
    "stream": [True],
    "stream_options": [{"include_usage": True}],
    "response_format": [{"type": "json_object"}],
}
FIELDS = st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in EXTREMES.items()})
BODIES = [
    {"prompt": "Hi", "logprobs": 20},
    {"prompt": ["日", [256], "<|im_end|>"], "echo": True, "logprobs": 1},
    {"messages": [user("Hi")], "logprobs": True},
    {"messages": [user("Hi")], "tools": [WEATHER], "tool_choice": "required"},
]


@pytest.fixture(scope="module")
def lm():
    return fast_copy(tiny_lm(tokenizer=tokenizer_of("qwen"), max_position_embeddings=256))


def test_schemathesis_finds_no_server_error(lm, tmp_path):
    with served(lm) as server:
        schema = server.url.replace("/v1", "/openapi.json")
        options = ["--checks", CHECKS, "--seed", "0", "--max-examples", "100", "--generation-database", "none"]
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run", schema]
        environment = os.environ | {"NO_PROXY": "127.0.0.1"}
        done = subprocess.run([*command, *options], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert server.metric("generated_tokens_total") > 0 and server.metric("refusals_total", status="400") > 100
        assert server.metric("replies_total", finish_reason="error") == server.metric("kv_blocks_in_use") == 0


@settings(max_examples=300)
@given(body=st.sampled_from(BODIES), fields=FIELDS)
def test_extreme_values_get_a_reply_or_a_refusal(server, body, fields):
    response = server.post(body | fields | {"max_tokens": 3})
    assert response.status_code in (200, 400) and "server_error" not in response.text
