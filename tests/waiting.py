"""Waiting for other processes."""

import re
import socket
import time


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Waited for {seconds} seconds."
        time.sleep(0.01)


def wait_for_server(server, log):
    """Wait until the process `server` listens at the address that it writes in `log`, and return that address.

    Jupyter writes its address before it binds the port, so the log alone doesn't show that the server is ready.
    """

    def logged_address():
        return re.search(r"http://127\.0\.0\.1:(\d+)(?=/)", log.read_text())

    def is_listening():
        assert server.poll() is None, f"The server ended:\n{log.read_text()}"
        address = logged_address()
        with socket.socket() as client:
            return address and client.connect_ex(("127.0.0.1", int(address[1]))) == 0

    wait_until(is_listening)
    return logged_address()[0]
