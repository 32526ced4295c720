"""As much of GitHub's API as the comments of one pull request take, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

_ISSUES = "/repos/team/app/issues"
_ON_A_PAGE = 2


class GitHub(HTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.comments, self.may_write = [], True
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.variables = {
            "GITHUB_API_URL": self.url,
            "GITHUB_SERVER_URL": self.url,
            "GITHUB_REPOSITORY": "team/app",
            "GH_HOST": "127.0.0.1",
            "GH_CONFIG_DIR": folder / "gh",
            "GH_NO_UPDATE_NOTIFIER": "1",
            "GH_TELEMETRY": "false",
            "NO_PROXY": "127.0.0.1",
        }

    @property
    def bodies(self):
        return [each["body"] for each in self.comments]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        assert address.path == f"{_ISSUES}/7/comments"
        page = int(parse_qs(address.query).get("page", ["1"])[0])
        rest = self.server.comments[(page - 1) * _ON_A_PAGE :]
        link = f'<{self.server.url}{address.path}?page={page + 1}>; rel="next"' if rest[_ON_A_PAGE:] else ""
        self._answer(200, rest[:_ON_A_PAGE], link)

    def do_POST(self):
        assert self.path == f"{_ISSUES}/7/comments"
        comment = {"id": len(self.server.comments) + 1, "user": {"type": "Bot"}}
        if self._write(comment):
            self.server.comments.append(comment)

    def do_PATCH(self):
        self._write(next(each for each in self.server.comments if self.path == f"{_ISSUES}/comments/{each['id']}"))

    def _write(self, comment):
        given = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.may_write:
            comment["body"] = given["body"]
            self._answer(200, comment)
        else:
            self._answer(403, {"message": "Resource not accessible by integration"})
        return self.server.may_write

    def _answer(self, status, content, link=""):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Link", link)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())
