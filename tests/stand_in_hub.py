"""A stand-in for the Hugging Face Hub on the loopback interface, for the real client to talk to."""

import base64
import hashlib
import io
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet

_ROUTE = re.compile(r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+))?/?(.*)")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, found = self.server, _ROUTE.fullmatch(urlsplit(self.path).path)
        repo, action, revision, path = (unquote(part or "") for part in found.groups()) if found else [""] * 4
        if hub.down:
            return None  # the connection closes with no answer
        if repo not in hub.repos:
            return self.reply(401, X_Error_Code="RepoNotFound")
        if (revision or "main") not in hub.repos[repo]:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        commit, files = hub.repos[repo][revision or "main"]
        if action == "tree":
            tree = [{"type": "file", "path": p, "size": len(b) * hub.scale, "oid": sha(b)} for p, b in files.items()]
            return self.reply(200, json.dumps(tree).encode())
        if action != "resolve":
            info = {"id": repo, "sha": commit, "private": repo in hub.private}
            return self.reply(200, json.dumps(info | {"siblings": [{"rfilename": name} for name in files]}).encode())
        if hub.gated and path != "README.md" and self.headers["Authorization"] != "Bearer hf_test":
            return self.reply(401, X_Error_Code="GatedRepo")
        if self.command == "GET" and path.endswith(".parquet"):
            hub.sent.append(path)
        return self.reply(200, files[path], X_Repo_Commit=commit, ETag=f'"{sha(files[path])}"')

    do_HEAD = do_GET

    def do_POST(self):
        """Uploads. Any token may write to acme, and nowhere else."""
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if hub.down:
            return None
        match urlsplit(self.path).path.split("/")[2:]:
            case ["repos", "create"]:
                asked = json.loads(body)
                repo = f"{asked['organization']}/{asked['name']}"
                if asked["organization"] != "acme" or "Authorization" not in self.headers:
                    return self.reply(403)
                if not (exists := repo in hub.repos):
                    hub.push({}, repo=repo)
                    hub.private |= {repo} if asked["visibility"] == "private" else set()
                return self.reply(409 if exists else 200, json.dumps({"url": f"{hub.url}/{repo}"}).encode())
            case ["models", _, _, "preupload", "main"]:
                modes = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
                return self.reply(200, json.dumps({"files": modes}).encode())
            case ["models", owner, name, "commit", "main"]:
                files = dict(hub.repos[repo := f"{owner}/{name}"]["main"][1])
                for change in map(json.loads, body.splitlines()):
                    if change["key"] == "file":
                        files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
                    elif change["key"] == "deletedFile":
                        del files[change["value"]["path"]]
                commit = hub.push(files, repo=repo)
                made = {"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit}
                return self.reply(200, json.dumps(made).encode())
            case ["validate-yaml"]:
                return self.reply(200, b"{}")
        return self.reply(404)

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    down, gated, scale = False, False, 1

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.repos, self.sent = f"http://127.0.0.1:{self.server_port}", {}, []
        self.private = set()

    def push(self, files, configs=None, branch="main", repo="acme/set"):
        """Make a commit. A file that is named in a list holds one row, whose text is that name."""
        files = files if isinstance(files, dict) else {path: parquet({"text": path}) for path in files}
        files = {".gitattributes": b"*.parquet filter=lfs"} | files
        if configs:
            files["README.md"] = f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()
        commit = sha(repr((self.url, files)).encode())
        self.repos.setdefault(repo, {}).update(dict.fromkeys([branch, commit], (commit, files)))
        return commit


def sha(data):
    return hashlib.sha1(data).hexdigest()


def parquet(*records, **features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.Table.from_pylist(records).replace_schema_metadata(metadata)
    pyarrow.parquet.write_table(table, file := io.BytesIO(), row_group_size=500)
    return file.getvalue()
