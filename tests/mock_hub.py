"""A Hugging Face Hub on loopback that serves one folder as one model, and fails on request."""

import hashlib
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

NAME, COMMIT = "some/model", "a" * 40
REVISION = re.compile(r"/(?:resolve|revision)/([^/]+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.requests: list[str] = []
        self.fault: str | int | None = None
        """An HTTP status, "silence", "hang up", "portal", "redirect", "cut" or "short"."""
        self.only = ""
        """The fault strikes the requests whose method and path hold each of these words."""
        self.closing = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(f"{self.command} {path}")
        fault = hub.fault if all(word in hub.requests[-1] for word in hub.only.split()) else None
        if fault == "silence":
            hub.closing.wait()
        elif fault == "hang up":
            self.close_connection = True
        elif fault == "redirect" and path != "/login":
            self._send(302, b"", {"Location": f"http://localhost:{hub.server_port}/login"})
        elif fault in ("portal", "redirect"):
            self._send(200, b"<html>Sign in to use this network</html>", {"Content-Type": "text/html"})
        elif isinstance(fault, int):
            self._send(fault, b"Come back later", {})
        elif NAME not in path:
            self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif (revision := REVISION.search(path)) and revision[1] not in ("main", "v1", COMMIT):
            self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/"):
            self._send_listing(path)
        else:
            self._send_file(path.rpartition("/")[2], fault)

    do_HEAD = do_GET

    def _send_listing(self, path: str) -> None:
        files = self.server.files
        listing: object = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        if "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            listing = entries if path.endswith(("main", COMMIT)) else []
        self._send(200, json.dumps(listing).encode(), {})

    def _send_file(self, name: str, fault: str | None) -> None:
        data, headers = self.server.files.get(name), {"X-Repo-Commit": COMMIT}
        if data is None:
            self._send(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
            return
        headers |= {"ETag": hashlib.sha256(data).hexdigest()}
        headers |= {} if fault == "short" else {"Content-Length": str(len(data))}
        self._send(200, data[: len(data) // 2] if fault else data, headers)

    def _send(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | headers).items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(folder: Path) -> Iterator[MockHub]:
    with MockHub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
