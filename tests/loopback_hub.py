"""As much of the Hub's HTTP interface as huggingface_hub needs to push and pull, and a process that talks to it.

Nothing here imports huggingface_hub, which reads its endpoint at import.
"""

import base64
import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKENS = {"hf_ann": "ann", "hf_bo": "bo"}


@dataclass
class Repo:
    private: bool
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)

    def __post_init__(self):
        self.commit({".gitattributes": b"*.safetensors filter=lfs\n"})

    def commit(self, files):
        self.head = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[self.head] = files

    @property
    def files(self):
        return self.commits[self.head]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def reset(self):
        self.repos, self.blobs = {}, {}
        self.received = []  # (method, path, body)
        self.drop = None  # hang up on requests that match this pattern

    def environment(self, home):
        flags = dict.fromkeys(("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS"), "1")
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | flags


def enter(environment):
    """Starts the client process."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
        del os.environ[name]
    os.environ.update(environment)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received.append((self.command, path, self.body))
        if hub.drop and re.search(hub.drop, f"{self.command} {path}"):
            return
        self.user = TOKENS.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        status, content, headers = self.route(path)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, path):
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if self.command == "PUT":
            self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
            return 200, b"", {}
        match = re.fullmatch(r"(?:/api/models)?/(\w+)/([\w-]+)(?:\.git)?(?:/(\w+)/([^/]+)/?(.*))?", path)
        owner, name, action, revision, file = match.groups() if match else [None] * 5
        repo = self.server.repos.get(f"{owner}/{name}")
        if repo is None or (repo.private and self.user != owner):
            return 404 if self.user else 401, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}
        if self.command == "POST":
            return self.write(repo, action, f"{owner}/{name}") if self.user == owner else (403, {"error": "No"}, {})
        return self.read(repo, action, repo.head if revision in (None, "main") else revision, file, f"{owner}/{name}")

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        if self.user != asked["organization"]:
            return 403 if self.user else 401, {"error": "Refused"}, {}
        existed = name in self.server.repos
        self.server.repos.setdefault(name, Repo(bool(asked.get("private") or asked.get("visibility") == "private")))
        return 409 if existed else 200, {"url": f"{self.server.url}/{name}"}, {}

    def write(self, repo, action, name):
        if action == "preupload":
            paths = [file["path"] for file in json.loads(self.body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return 200, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}, {}
        if action == "info":
            actions = {"actions": {"upload": {"href": f"{self.server.url}/blob"}}}
            return 200, {"objects": [each | actions for each in json.loads(self.body)["objects"]]}, {}
        files = dict(repo.files)
        for kind, value in ((line["key"], line["value"]) for line in map(json.loads, self.body.splitlines())):
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        repo.commit(files)
        return 200, {"commitOid": repo.head, "commitUrl": f"{self.server.url}/{name}/commit/{repo.head}"}, {}

    def read(self, repo, action, commit, file, name):
        if commit not in repo.commits:
            return 404, {"error": "Invalid rev id"}, {"X-Error-Code": "RevisionNotFound"}
        files, headers = repo.commits[commit], {"X-Repo-Commit": commit}
        oids = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action in (None, "revision"):
            return (
                200,
                {"id": name, "sha": commit, "private": repo.private, "siblings": [{"rfilename": p} for p in files]},
                {},
            )
        if action == "tree" and not file:
            return 200, [{"type": "file", "path": p, "size": len(files[p]), "oid": oids[p]} for p in files], {}
        if action == "resolve" and file in files:
            return 200, files[file], headers | {"ETag": f'"{oids[file]}"'}
        return 404, {"error": "Entry not found"}, headers | {"X-Error-Code": "EntryNotFound"}
