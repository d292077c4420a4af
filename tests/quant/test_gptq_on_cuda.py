import pytest

import helpers
from tests.quant.support import CHECKPOINTS, QUANTIZED, error_from_expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUANTIZED)
def test_logits_match_on_cuda(name, device):
    model = helpers.load_gptq(CHECKPOINTS / name, "fp32")
    assert model.device.type == device.type
    assert error_from_expected(model, name) < 1e-2
