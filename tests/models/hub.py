"""A hub on loopback that serves one folder as a model, and counts the bytes of weights that it sends."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT, SIGNATURE = "c" * 40, "Signature=private"


class Hub:
    """As the real one does, it redirects to the weights in a storage with another address."""

    def __init__(self, folder):
        self.folder, self.ranges, self.expired = Path(folder), True, False
        self.sent, self.requests, self.tokens_at_storage = 0, 0, set()
        self.most_per_reply = self.most_in_all = float("inf")  # it hangs up after so many bytes
        self.silent, self.closed, self.lock = False, threading.Event(), threading.Lock()
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.storage = (f"http://127.0.0.1:{one.server_port}" for one in self._servers)
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.closed.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server.hub, self.path.partition("?")[0].rpartition("/")[2]
        stored = self.path.startswith("/storage/")
        if not (stored or "/resolve/" in self.path) or not (path := hub.folder / name).is_file():
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        data = path.read_bytes()
        if not name.endswith(".safetensors"):
            return self._reply(200, {"ETag": hashlib.sha1(data).hexdigest()}, data)
        if not stored:
            linked = {"X-Linked-ETag": hashlib.sha256(data).hexdigest(), "X-Linked-Size": len(data)}
            return self._reply(302, {"Location": f"{hub.storage}/storage/{name}?{SIGNATURE}", **linked})
        if hub.expired:
            return self._reply(403, {})
        if hub.silent:
            return hub.closed.wait(60)
        status, headers = 200, {"ETag": hashlib.sha256(data).hexdigest()}
        if hub.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, headers = 206, {"Content-Range": f"bytes {asked[1]}-{asked[2]}/{len(data)}"}
            data = data[int(asked[1]) : int(asked[2]) + 1]
        with hub.lock:
            most = min(len(data), hub.most_per_reply, hub.most_in_all - hub.sent) * (self.command == "GET")
            hub.sent, hub.requests = hub.sent + most, hub.requests + 1
            hub.tokens_at_storage |= {self.headers.get("Authorization")} if status == 206 else set()
        self._reply(status, headers, data, most)

    do_HEAD = do_GET

    def _reply(self, status, headers, data=b"", most=None):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[:most])

    def log_message(self, *_):
        pass
