"""The parts of lessons 09 to 11 that differ on Windows, with Windows imitated."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from torch._inductor import config

from helpers.aot import compiling as backend
from helpers.course import compiling

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="imitates Windows on Linux")

# torch's Windows wheels refuse a TCPStore unless it is given use_libuv=False.
WITHOUT_LIBUV = """
import torch.distributed as dist

def refusing(self, *args, use_libuv=True, make=dist.TCPStore.__init__, **options):
    if use_libuv:
        raise dist.DistStoreError("use_libuv was requested but PyTorch was built without libuv support")
    make(self, *args, use_libuv=False, **options)

dist.TCPStore.__init__ = refusing
"""
SCRIPT = """
import torch.distributed as dist

dist.init_process_group("gloo")
ranks = [None, None]
dist.all_gather_object(ranks, dist.get_rank())
if dist.get_rank() == 0:
    print(ranks)
dist.destroy_process_group()
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Be on Windows with nothing on the PATH, and return a function that puts a program there."""
    for module in (backend, compiling):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with config.patch({"cpp.cxx": config.cpp.cxx}):
        yield lambda name: (tmp_path / name).touch(0o755)


def test_with_only_gcc_the_demos_say_how_to_get_msvc_and_go_on(install, capsys):
    install("g++")
    assert not compiling.has_inductor(otherwise="The step is traced.")
    assert "Build Tools" in (printed := capsys.readouterr().out) and "The step is traced." in printed


def test_gcc_is_refused_as_cxx(install, monkeypatch, capsys):
    install("g++")
    monkeypatch.setenv("CXX", "g++")
    assert not compiling.has_inductor(otherwise="")
    assert "unset CXX" in capsys.readouterr().out


def test_msvc_serves_inductor_and_not_the_native_ops(install):
    install("cl")
    install("g++")
    assert compiling.has_inductor(otherwise="")
    assert not compiling.has_compiler(otherwise="")


@pytest.mark.slow
def test_two_processes_meet_without_libuv(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LIBUV)
    (tmp_path / "script.py").write_text(SCRIPT)
    env = os.environ | {"PYTHONPATH": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo", "USE_LIBUV": "0"}  # Windows' default.

    def launch(*launcher):
        command = [sys.executable, "-m", *launcher, "--nproc-per-node", "2", tmp_path / "script.py"]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)

    assert "without libuv" in launch("torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1").stderr
    ours = launch("helpers.jobs.torchrun")
    assert ours.returncode == 0, ours.stderr
    assert json.loads(ours.stdout) == [0, 1]
