"""Just enough of the Hugging Face Hub, on 127.0.0.1, for the real client to push and pull."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private = {}, {}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            if repo.startswith("dropped/"):
                return None
            status = 403 if repo.startswith("forbidden/") else 409 if repo in hub.private else 200
            if status == 200:
                hub.private[repo] = request.get("private", request.get("visibility") == "private")
            return self.send_reply({"url": f"{hub.url}/{repo}"}, status)
        if self.path == "/api/validate-yaml" and b"not-a-license" in body:
            return self.send_reply({"errors": [{"message": "unknown license"}]}, 400)
        if self.path.endswith("/preupload/main"):
            files = json.loads(body)["files"]
            return self.send_reply(
                {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        if match := re.fullmatch(r"/api/models/(.+)/commit/main", self.path):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[match[1], line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            return self.send_reply({"commitUrl": f"{hub.url}/{match[1]}/commit/{COMMIT}", "commitOid": COMMIT})
        return self.send_reply({})

    def do_GET(self):
        hub = self.server
        if (repo := self.path.removeprefix("/api/models/")) in hub.private:
            return self.send_reply({"id": repo, "private": hub.private[repo]})
        match = re.fullmatch(r"/(.+)/resolve/\w+/(.+)", self.path)
        if not match or match[1] not in hub.private:
            return self.send_reply({}, 404, X_Error_Code="RepoNotFound")
        if (content := hub.files.get(match.groups())) is None:
            return self.send_reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        return self.send_reply(content, ETag=hashlib.sha1(content).hexdigest(), X_Repo_Commit=COMMIT)

    do_HEAD = do_GET
