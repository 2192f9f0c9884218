"""A hub on 127.0.0.1 that serves folders as the commits of owner/model, or "model" for short."""

import hashlib
import json
import re
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.honours_range, self.is_down = True, False
        #: For "api", "HEAD", "GET" or "Range": the status and headers of the next answers, or as a tuple, of all.
        self.failures = {}
        #: If set, the only token that it serves.
        self.token = None
        #: The revisions that files were asked at, the files that were asked for whole, and the bytes of ranges.
        self.revisions, self.downloads, self.ranged = set(), set(), 0

    def publish(self, folder, ref="main"):
        commit = hashlib.sha1(bytes(folder)).hexdigest()
        self.commits[commit], self.refs[ref] = folder, commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if hub.is_down:
            return
        info = re.fullmatch(r"/api/models/(?:owner/)?model(?:/revision/([^/?]+))?\??", self.path)
        file = re.fullmatch(r"/(?:owner/)?model/resolve/([^/]+)/(.+)", self.path)
        if not info and not file:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
            return
        revision = unquote((info or file)[1] or "main")
        commit = hub.refs.get(revision, revision)
        if failure := hub.failures.get("api" if info else "Range" if "Range" in self.headers else self.command):
            self.answer(*failure if isinstance(failure, tuple) else failure.pop(0))
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif commit not in hub.commits:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif info:
            self.send_listing(commit)
        else:
            hub.revisions.add(revision)
            self.send_file(commit, unquote(file[2]))

    def do_HEAD(self):
        self.do_GET()

    def send_listing(self, commit):
        folder = self.server.commits[commit]
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        siblings = [{"rfilename": name} for name in (".gitattributes", *names)]
        self.answer(200, {}, json.dumps({"id": "owner/model", "sha": commit, "siblings": siblings}).encode())

    def send_file(self, commit, name):
        hub = self.server
        data = (hub.commits[commit] / name).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
        if "Range" not in self.headers:
            hub.downloads.add(name)
        elif hub.honours_range:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            part = data[first : last + 1]
            hub.ranged += len(part)
            self.answer(206 if part else 416, headers, part)
            return
        self.answer(200, headers, data)

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the client leaves once it has the bytes that it wants
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass
