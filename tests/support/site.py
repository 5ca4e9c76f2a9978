"""A scriptable web site that records what it received."""

import itertools
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    status: int = 200
    body: bytes | str = "<html><body>page</body></html>"
    headers: dict = field(default_factory=dict)
    delay: float = 0
    body_delay: float = 0
    hang_up: bool = False


def redirect(location, status=302, **options):
    return Reply(status, headers={"Location": location}, **options)


def slow_down(seconds, **options):
    return Reply(429, headers={"Retry-After": str(seconds)}, **options)


@dataclass
class Hit:
    time: float
    method: str
    path: str
    headers: dict
    body: bytes
    attempt: int
    """How often this path has been asked for, from 1."""
    number: int
    """Its place among the site's hits, from 1, without robots.txt."""
    open: int
    """Requests that the site was working on, this one included."""
    status: int | None = None
    answered: float | None = None


class Site:
    """`respond(hit)` and `robots` give a Reply, a status, a body, or None for a plain page."""

    def __init__(self, host, respond=None, robots=404):
        self.respond, self.robots = respond, robots
        self.hits = []
        self._open = 0
        self._lock = threading.Lock()
        self._server = _Server((host, 0), _Handler)
        self._server.site = self
        self.host, self.port = self._server.server_address

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def url(self, path="/"):
        return f"http://{self.host}:{self.port}{path}"

    def urls(self, count, prefix="/"):
        return [self.url(f"{prefix}{number}") for number in range(count)]

    @property
    def pages(self):
        return [hit for hit in self.hits if hit.path != "/robots.txt"]

    @property
    def paths(self):
        return [hit.path for hit in self.pages]

    def arrive(self, method, path, headers, body):
        with self._lock:
            self._open += 1
            attempt = 1 + sum(hit.path == path for hit in self.hits)
            number = len(self.pages) + 1
            hit = Hit(time.monotonic(), method, path, headers, body, attempt, number, self._open)
            self.hits.append(hit)
            script = self.robots if path == "/robots.txt" else self.respond
            reply = script(hit) if callable(script) else script
        if isinstance(reply, int):
            reply = Reply(reply)
        elif not isinstance(reply, Reply):
            reply = Reply() if reply is None else Reply(body=reply)
        hit.status = reply.status
        return hit, reply

    def leave(self, hit):
        with self._lock:
            self._open -= 1
            hit.answered = time.monotonic()


def gaps(hits):
    return [later.time - earlier.time for earlier, later in itertools.pairwise(hits)]


def closed_port(host="127.0.0.1"):
    with socket.socket() as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self):
        # HTTPServer's own version looks the address up in DNS.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        site = self.server.site
        sent = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        hit, reply = site.arrive(self.command, self.path, dict(self.headers), sent)
        time.sleep(reply.delay)
        site.leave(hit)
        if reply.hang_up:
            self.close_connection = True
            return
        body = reply.body.encode() if isinstance(reply.body, str) else reply.body
        self.send_response(reply.status)
        headers = {"Content-Type": "text/html", "Content-Length": len(body), **reply.headers}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        time.sleep(reply.body_delay)
        if self.command != "HEAD" and reply.status != 304:
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass
