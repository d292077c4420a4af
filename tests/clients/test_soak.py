import pytest

from tests.clients import soak
from tests.support import save_tiny


@pytest.mark.slow
def test_a_short_soak_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    assert soak.check(str(save_tiny(tmp_path)), 300) == []
