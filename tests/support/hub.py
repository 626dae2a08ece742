"""A Hugging Face hub on loopback, with just the endpoints that a download uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/tiny"

_ROUTE = re.compile(rf"/(?:api/models/)?{REPO}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class Hub(ThreadingHTTPServer):
    """`variables` point a process at it, with a cache of its own under `folder`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.refs, self.commits = folder, {}, {}
        self.downloads, self.after_request = [], lambda: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def variables(self, user):
        endpoint = f"http://127.0.0.1:{self.server_port}"
        cache = {"HF_HOME": str(self.folder / user), "HF_HUB_CACHE": str(self.folder / user)}
        return cache | {"HF_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}

    def push(self, folder, *refs):
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[commit] = files
        self.refs |= dict.fromkeys((commit, *refs), commit)
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        commit = route and self.server.refs.get(route[2] or "main")
        self.server.after_request()
        if not commit:
            return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files, headers = self.server.commits[commit], {"X-Repo-Commit": commit}
        if route[1] == "tree":
            return self._send(200, json.dumps([_entry(*it) for it in files.items()]).encode())
        if route[1] != "resolve":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": REPO, "sha": commit, "siblings": siblings}
            return self._send(200, json.dumps(info).encode())
        if route[3] not in files:
            return self._send(404, b"{}", headers | {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.downloads.append(route[3])
        data = files[route[3]]
        return self._send(200, data, headers | {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'})

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry | {"lfs": lfs} if name.endswith(".safetensors") else entry
