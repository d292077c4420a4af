"""`load` of a model that is already in memory."""

from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DataParallel, DistributedDataParallel
from transformers import AutoModelForCausalLM

import helpers
from helpers.course.tiny import llama3_tokenizer, tiny_model
from helpers.quant.models import plain_copy
from tests.quant.support import WIDE, logits, save_adapter
from tests.support import save_tiny, solo_generate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT = "What is the capital of France?"


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.setenv("DECODELAB_NATIVE", "0")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), **WIDE)


@pytest.fixture
def model(base):
    return AutoModelForCausalLM.from_pretrained(base)


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def assert_loads_unchanged(wrapped, model, fast):
    """`wrapped` gives the greedy tokens of `model`, which is inside it, and keeps its modules and its weights."""
    tokenizer = llama3_tokenizer()
    modules, state = list(wrapped.modules()), deepcopy(wrapped.state_dict())
    reply = helpers.load(wrapped, fast=fast).generate([PROMPT], 6)[0]
    assert list(wrapped.modules()) == modules
    torch.testing.assert_close(wrapped.state_dict(), state, rtol=0, atol=0)
    assert list(reply.token_ids) == solo_generate(model, tokenizer.encode(PROMPT), 6, {tokenizer.eos_token_id})


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("wrap", [lambda model: model, DistributedDataParallel], ids=["bare", "ddp"])
def test_a_model_object_gives_its_own_tokens(model, wrap, has_adapter, fast, process_group, tmp_path):
    if has_adapter:
        model = save_adapter(model, tmp_path)
    assert_loads_unchanged(wrap(model), model, fast)


@pytest.mark.parametrize("fast", [False, True])
def test_a_compiled_model_loads(model, fast):
    graphs = []

    def eager(graph, _):
        graphs.append(graph)
        return graph

    model.model.norm.compile(backend=eager)
    assert_loads_unchanged(torch.compile(DataParallel(model), backend=eager), model, fast)
    assert graphs


def test_the_fast_decoder_takes_a_compiled_model_with_an_adapter(model, tmp_path):
    tuned = save_adapter(model, tmp_path)
    assert_loads_unchanged(torch.compile(tuned, backend="eager"), tuned, fast=True)


@pytest.mark.parametrize("kind", ["gptq", "nf4"])
def test_the_fast_decoder_takes_a_quantized_model(base, kind, tmp_path):
    if kind == "gptq":
        model = helpers.load_gptq(helpers.quantize_gptq(base, tmp_path, calibration="Hi", progress=False), device="cpu")
    else:
        model = helpers.load(base, quant="nf4", device="cpu").as_transformers()
    assert_loads_unchanged(model, model, fast=True)


def test_a_plain_model_is_not_copied_and_a_merge_is_not_rounded(model, tmp_path):
    assert plain_copy(model, torch.float16) is model
    tuned = save_adapter(model.bfloat16(), tmp_path)
    merged = plain_copy(tuned, torch.float32)
    assert tuned.dtype == torch.bfloat16
    torch.testing.assert_close(logits(merged), logits(tuned.float()), atol=2e-3, rtol=0)


def test_a_ddp_model_can_be_merged_and_diagnosed(model, process_group, tmp_path):
    tuned = save_adapter(model, tmp_path)
    wrapped = DistributedDataParallel(tuned)
    torch.testing.assert_close(logits(helpers.merge_adapter(wrapped)), logits(tuned), atol=2e-3, rtol=0)
    assert helpers.diagnose(wrapped).ok


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"quant": "nf4"}, "pass the model's name"),
        ({"quant": "w8"}, "add fast=True"),
        ({"adapter": "some/adapter"}, "PeftModel.from_pretrained"),
        ({"revision": "main"}, "leave revision out"),
        ({"dtype": "bf16"}, r"model\.to\(torch\.bfloat16\)"),
    ],
)
def test_an_option_that_would_change_the_object_is_refused(model, options, cure):
    with pytest.raises(helpers.UsageError, match=cure):
        helpers.load(model, **options)
    assert helpers.load(model, device="cpu", dtype="fp32").as_transformers() is model


@pytest.mark.parametrize("fast", [False, True])
def test_an_object_that_cannot_generate_is_refused(model, fast):
    cases = [
        (torch.nn.Linear(2, 2), "Linear is not a transformers model"),
        (model.model, "language model head"),
        (deepcopy(model).to("meta"), "meta device"),
        (tiny_model(), "pass tokenizer="),
    ]
    for value, cure in cases:
        with pytest.raises(helpers.UsageError, match=cure):
            helpers.load(value, fast=fast)


def test_an_adapter_is_never_merged_wrongly(model, tmp_path):
    tuned = save_adapter(model, tmp_path)
    with pytest.raises(helpers.UsageError, match="not a PeftModel"):
        helpers.load(model, fast=True)  # PEFT has put its layers into this model.
    with tuned.disable_adapter(), pytest.raises(helpers.UsageError, match="switched off"):
        helpers.load(tuned, fast=True)
