"""A stand-in for the Hub on loopback: enough of its API for huggingface_hub to create, upload and download."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.tokens = {}, {}, set()

    def key(self, repo, revision):
        """A branch is kept as a repository of its own. A commit is found while it is the latest."""
        by_commit = (key for key in self.repos if key.split("@")[0] == repo and self.commit(key) == revision)
        return repo if revision in (None, "main") else next(by_commit, f"{repo}@{revision}")

    def commit(self, repo):
        return hashlib.sha1(repr(sorted(self.repos[repo].items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlsplit(self.path).path
        if path == "/api/validate-yaml":
            return self.reply({})
        hub.tokens.add(self.headers["Authorization"])
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            hub.repos.setdefault(repo, {})
            hub.private[repo] = request.get("private") or request.get("visibility") == "private"
            return self.reply({"url": f"{hub.address}/{repo}"})
        repo, action, revision = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)/(.+)", path).groups()
        if action == "branch":
            hub.repos.setdefault(hub.key(repo, revision), dict(hub.repos[repo]))
            return self.reply({})
        if (key := hub.key(repo, revision)) not in hub.repos:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        if action == "preupload":
            files = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                for file in json.loads(body)["files"]
            ]
            return self.reply({"files": files})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.repos[key][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.repos[key][line["value"]["path"]]
        return self.reply(
            {"commitUrl": f"{hub.address}/{repo}/commit/{hub.commit(repo)}", "commitOid": hub.commit(repo)}
        )

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        match = re.match(r"/(?:api/models/)?([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not match or match[1] not in hub.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        repo, action, revision, name = match.groups()
        key = hub.key(repo, revision)
        files, commit = hub.repos[key], hub.commit(key)
        tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action == "resolve" and name in files:
            return self.reply(files[name], ETag=f'"{tags[name]}"', X_Repo_Commit=commit)
        if action == "tree" and not name:
            return self.reply(
                [{"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files]
            )
        if action in (None, "revision"):
            return self.reply({"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]})
        return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_GET
