"""A webhook that keeps what is posted to it, a line each, in a file. It needs only the standard library.

The path says how it answers: /redirect, /broken, /busy (429 at first), /slow (never), and 200 for any other.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "T0K3N-of-the-hook"


def posts_in(file):
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


class Hook(ThreadingHTTPServer):
    def __init__(self, host, file):
        super().__init__((host, 0), Handler)
        self.file, self.closing, self.lock = file, threading.Event(), threading.Lock()

    def url(self, path="ok"):
        return f"http://{self.server_address[0]}:{self.server_port}/{path}/{TOKEN}"

    def bodies(self, path="ok"):
        return [post["body"] for post in posts_in(self.file) if f"/{path}/" in post["path"]]

    def events(self):
        return [body["event"] for body in self.bodies()]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        with self.server.lock, self.server.file.open("a") as file:
            print(json.dumps({"path": self.path, "body": body}), file=file)
        kind = self.path.split("/")[1]
        if kind == "slow":
            self.server.closing.wait()
            return
        is_busy = kind == "busy" and len(self.server.bodies("busy")) == 1
        self.send_response(429 if is_busy else {"redirect": 302, "broken": 500}.get(kind, 200))
        self.send_header("Location", self.server.url("elsewhere"))
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def listening(file, host="127.0.0.1"):
    with Hook(host, file) as hook:
        threading.Thread(target=hook.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hook
        finally:
            hook.closing.set()
            hook.shutdown()
