"""The tests' wait for JupyterLab, on a stand-in that writes its address some time before it listens."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.waiting import wait_for_server

ANNOUNCE = """
import socket, time
server = socket.socket()
server.bind(("127.0.0.1", 0))
print(f"http://127.0.0.1:{server.getsockname()[1]}/lab", flush=True)
time.sleep(0.3)
"""


@contextmanager
def stand_in(log, then):
    with log.open("w") as output:
        server = subprocess.Popen([sys.executable, "-c", ANNOUNCE + then], stdout=output, stderr=output)
    try:
        yield server
    finally:
        server.kill()
        server.wait()


def test_the_wait_ends_only_when_the_server_listens(tmp_path):
    log = tmp_path / "log"
    with stand_in(log, "server.listen(); time.sleep(60)") as server:
        address = wait_for_server(server, log)
        assert log.read_text().strip() == f"{address}/lab"
        socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))).close()


def test_a_server_that_ends_after_writing_its_address_shows_its_log(tmp_path):
    log = tmp_path / "log"
    with stand_in(log, "raise SystemExit('No port')") as server, pytest.raises(AssertionError, match="No port"):
        wait_for_server(server, log)
