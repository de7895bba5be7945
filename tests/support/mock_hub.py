"""A model hub on loopback, with as much of its protocol as a download needs."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" + "0" * 34
MODEL = "acme/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.gated = False
        self.status = 200
        self.answering = threading.Event()
        self.answering.set()
        self.downloads, self.requests = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((path, self.headers["User-Agent"]))
        hub.answering.wait()
        if hub.status != 200:
            return self._send(hub.status)
        if MODEL not in path:
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = [*path.split(MODEL)[1].split("/", 3)[1:], "", "", ""][:3]
        if revision not in ("", "main", COMMIT):
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in hub.files.items()
            ]
            return self._send(200, body=json.dumps(tree).encode())
        if kind != "resolve":
            return self._send(200, body=json.dumps({"id": MODEL, "sha": COMMIT}).encode())
        if hub.gated:
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        if name not in hub.files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        if self.command == "GET":
            hub.downloads.append(name)
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{_digest(hub.files[name])}"'}
        return self._send(200, headers, hub.files[name])

    do_HEAD = do_GET

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _digest(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
