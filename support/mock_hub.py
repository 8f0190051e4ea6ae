"""A Hub on the loopback interface that serves folders, and counts what it sends."""

import hashlib
import json
import math
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

COMMIT = "c0ffee" + "0" * 34
_LARGE = (".safetensors", ".gguf")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folders = {}
        # By (repository, file).
        self.sent_bytes, self.downloads = Counter(), []
        self.honours_ranges = True
        # Repositories whose weights can be peeked at, but not downloaded.
        self.failing = set()
        # The commit of every branch, by repository, where it is not `COMMIT`.
        self.commits = {}
        # What the network does to requests whose path holds `outage_at`: "drop" them, stay
        # "silent", or answer with a page of its own and this status.
        self.outage, self.outage_at = None, "/"
        # The headers of that page, and how many more requests meet the outage.
        self.outage_headers, self.outage_lasts = {}, math.inf
        # Files whose next download breaks off halfway.
        self.cut_once = set()
        self.requests = 0
        self.closing = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests += 1
        if self.server.outage and self.server.outage_at in path and self.server.outage_lasts:
            self.server.outage_lasts -= 1
            self._fail(self.server.outage)
        else:
            self._answer(path)

    def _fail(self, outage):
        if outage == "silent":
            self.server.closing.wait()
        elif outage != "drop":
            headers = {"Content-Type": "text/html"} | self.server.outage_headers
            self._send(outage, b"<html>Sign in</html>", headers)

    def _commit(self, repository):
        return self.server.commits.get(repository, COMMIT)

    def _answer(self, path):
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/.*)?", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if not (folder := self.server.folders.get((api or file or [0, 0])[1])):
            self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif api:
            files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
            listing = [_entry(name, path) for name, path in files.items()]
            siblings = [{"rfilename": entry["path"], "size": entry["size"]} for entry in listing]
            info = {"id": api[1], "sha": self._commit(api[1]), "siblings": siblings}
            self._send(200, json.dumps(listing if api[2] == "tree" else info).encode())
        else:
            self._send_file(file[1], file[2], folder / unquote(file[3]))

    do_HEAD = do_GET

    def _send_file(self, repository, revision, path):
        if not path.exists():
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        data = path.read_bytes()
        commit = revision if re.fullmatch("[0-9a-f]{40}", revision) else self._commit(repository)
        headers = {"ETag": f'"{_tag(path)}"', "X-Repo-Commit": commit}
        status, wanted = 200, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and self.server.honours_ranges:
            status, part = 206, data[int(wanted[1]) : int(wanted[2] or len(data)) + 1]
            last = int(wanted[1]) + len(part) - 1
            data, headers["Content-Range"] = part, f"bytes {wanted[1]}-{last}/{len(data)}"
        if self.command == "GET":
            if not wanted and path.name in self.server.cut_once:
                self.server.cut_once.remove(path.name)
                data, headers["Content-Length"] = data[: len(data) // 2], str(len(data))
            self.server.sent_bytes[repository, path.name] += len(data)
            if not wanted and path.suffix in _LARGE:
                if repository in self.server.failing:
                    return self._send(403, b"")
                self.server.downloads.append(repository)
        return self._send(status, data, headers)

    def _send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def _tag(path):
    """As on the Hub, a large file's is the SHA-256 of its contents."""
    if path.suffix in _LARGE:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return hashlib.sha1(bytes(path)).hexdigest()


def _entry(name, path):
    entry = {"type": "file", "path": name, "size": path.stat().st_size, "oid": _tag(path)}
    if path.suffix in _LARGE:
        entry["lfs"] = {"oid": entry["oid"], "size": entry["size"], "pointerSize": 134}
    return entry


@contextmanager
def serving(monkeypatch, cache):
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("LLAMA_CACHE", raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
