"""Loading by name from a mock Hub that fails. The client reads HF_ENDPOINT on import, so it has its own process."""

import errno
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import pytest
from huggingface_hub import constants

import helpers
from helpers.loading import outages
from tests.mock_hub import NAME, serving
from tests.quant.gguf_support import MODELS
from tests.support import save_tiny

pytestmark = pytest.mark.slow


def try_loading(cache, disk_error=None, revision=None, name=NAME):
    """Return "loaded" or the refusal, and the pauses that the client asked for before its retries."""
    failure = disk_error and OSError(disk_error, os.strerror(disk_error))
    with (
        patch.object(constants, "HF_HUB_CACHE", str(cache)),
        patch.object(outages, "TIMEOUT_SECONDS", 2),
        patch("huggingface_hub.file_download.http_get", side_effect=failure) if failure else nullcontext(),
        patch("time.sleep") as sleep,
    ):
        try:
            assert helpers.load(name, revision=revision).tokenizer.chat_template
            outages._answers.clear()  # As if some time had passed. A failed load must forget by itself.
            outcome = "loaded"
        except helpers.UsageError as error:
            outcome = str(error)
    assert not constants.HF_HUB_OFFLINE and "\n" not in outcome
    return outcome, sleep.call_count


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with serving(save_tiny(tmp_path_factory.mktemp("model"))) as hub:
        yield hub


@pytest.fixture(scope="module")
def client(hub, tmp_path_factory):
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path_factory.mktemp("home")), "HF_HUB_OFFLINE": "0"}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, settings | {"HF_TOKEN": "", "NO_PROXY": "127.0.0.1,localhost"}):
            pool.submit(int).result()
        yield pool


@pytest.fixture
def load(hub, client, tmp_path):
    def load(fault=None, only="", **options):
        hub.fault, hub.only, hub.requests = fault, only, []
        return client.submit(try_loading, tmp_path, **options).result()

    return load


@pytest.mark.parametrize(
    ("fault", "only", "cure"),
    [
        (429, "", "busy or down; try again in a few minutes"),
        (503, "", "busy or down; try again in a few minutes"),
        (429, "/api/", "busy or down; try again in a few minutes"),
        ("portal", "", "sign in to this network"),
        ("redirect", "", "sign in to this network"),
        (511, "", "sign in to this network"),
        ("silence", "", "can't be reached; connect once"),
        ("hang up", "", "can't be reached; connect once"),
    ],
)
def test_an_outage_is_named_and_a_cached_model_loads_with_no_retries(load, hub, fault, only, cure):
    refusal, pauses = load(fault, only)
    assert "is not on this machine" in refusal and cure in refusal and pauses == 0
    assert load() == ("loaded", 0)
    assert load(fault, only) == ("loaded", 0)
    assert len(hub.requests) <= 2, hub.requests


@pytest.mark.parametrize(
    ("fault", "file"),
    [
        *(("cut", file) for file in ("/config.json", "tokenizer_config", "tokenizer.json", "generation_config")),
        *((fault, "model.safetensors") for fault in ("cut", "short", 503)),
    ],
)
def test_a_cut_download_says_to_try_again_and_that_works(load, fault, file):
    refusal, _ = load(fault, f"GET {file}")
    assert "was cut short" in refusal and "try again" in refusal
    assert load() == ("loaded", 0)


@pytest.mark.parametrize("file", ["tokenizer_config", "tokenizer.json", "model.safetensors"])
def test_half_a_model_in_an_outage_is_not_blamed_on_its_format(load, file):
    load("cut", f"GET {file}")
    refusal, pauses = load(503)
    assert "partly downloaded" in refusal and "try again" in refusal and pauses == 0


@pytest.mark.parametrize(("number", "cure"), [(errno.ENOSPC, "free some space"), (errno.EACCES, "writable")])
def test_a_disk_that_takes_no_more_is_named(load, tmp_path, number, cure):
    refusal, _ = load(disk_error=number)
    assert str(tmp_path) in refusal and cure in refusal


def test_a_revision_is_downloaded_and_then_loads_in_an_outage(load, hub):
    assert "has no revision 'v9'" in load(revision="v9")[0]
    assert load(revision="v1") == ("loaded", 0)
    assert not [request for request in hub.requests if request.startswith("GET") and "/main" in request]
    assert load(503, revision="v1") == ("loaded", 0)


@pytest.mark.parametrize("file", ["model.safetensors", "generation_config"])
def test_a_file_that_the_hub_fails_to_find_is_not_taken_for_absent(load, file):
    assert "try again" in load(503, f"HEAD {file}")[0]
    assert load() == ("loaded", 0)


def test_a_mirror_without_the_api_is_no_outage(load):
    assert load(404, "/api/") == ("loaded", 0)


def test_a_repository_of_gguf_files_loads_and_then_loads_in_an_outage(load, hub, monkeypatch):
    parts = {file.name: file.read_bytes() for file in (MODELS / "split").iterdir()}
    monkeypatch.setattr(hub, "files", parts | {"config.json": b"{}", "mmproj-F16.gguf": b""})
    assert "busy or down" in load(503)[0]
    assert "was cut short" in load("cut", "GET 00002-of")[0]
    assert "try again" in load(503)[0]
    assert load() == ("loaded", 0)
    assert not [request for request in hub.requests if request.startswith("GET") and "mmproj" in request]
    assert load(503) == ("loaded", 0)


def test_one_of_several_gguf_files_is_chosen_by_name(load, hub, monkeypatch):
    data = (MODELS / "llama.gguf").read_bytes()
    monkeypatch.setattr(hub, "files", {"a-F16.gguf": data, "a-Q4_0.gguf": data[:-99]})
    assert f"a-F16.gguf, a-Q4_0.gguf; choose one, as in {NAME}/a-Q4_0.gguf" in load()[0]
    assert "has no b.gguf; pass one of its files: a-F16.gguf" in load(name=f"{NAME}/b.gguf")[0]
    assert f"run `hf download {NAME} a-Q4_0.gguf --force-download" in load(name=f"{NAME}/a-Q4_0.gguf")[0]
    assert "check the spelling" in load(name="other/name/a-F16.gguf")[0]
    assert load(name=f"{NAME}/a-F16.gguf", revision="v1") == ("loaded", 0)
    assert load(503, name=f"{NAME}/a-F16.gguf", revision="v1") == ("loaded", 0)
