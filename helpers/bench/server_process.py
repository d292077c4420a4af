"""A server in a process of its own, on a free loopback port."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from tempfile import TemporaryFile

import psutil
import torch

from helpers.bench.http_client import HOST, TIMEOUT_SECONDS
from helpers.errors import UsageError


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int

    def processes(self) -> list[psutil.Process]:
        """`transformers serve` runs its model in a child process."""
        return [self.process, *self.process.children(recursive=True)]

    def suspend(self) -> None:
        for process in self.processes():
            process.suspend()

    def resume(self) -> None:
        for process in self.processes():
            process.resume()

    def is_healthy(self) -> bool:
        with suppress(ConnectionError), closing(HTTPConnection(HOST, self.port, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False


@contextmanager
def running(command: Sequence[object]) -> Iterator[Server]:
    """Run a command that takes --host and --port, with torch's number of threads, and wait for its /health."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", HOST, "--port", str(port)]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with TemporaryFile() as log, subprocess.Popen(arguments, stdout=log, stderr=log, env=environment) as child:
        server = Server(psutil.Process(child.pid), port)
        try:
            while not server.is_healthy():
                if child.poll() is not None:
                    log.seek(0)
                    ending = log.read().decode(errors="replace")[-1000:]
                    raise UsageError(f"`{' '.join(arguments)}` stopped. Its output ended with:\n{ending}")
                time.sleep(0.1)
            yield server
        finally:
            for process in server.processes() if child.poll() is None else []:
                process.kill()
