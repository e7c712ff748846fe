"""HTTP servers in a thread, and one that passes requests on to MinIO or fails as clouds do."""

import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """The client sees the connection close, as it would if the server were down."""


@contextmanager
def serving(answer):
    """Yields a URL at which `answer` turns each request into a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, data = answer(
                SimpleNamespace(
                    command=self.command, path=self.path, headers=self.headers, body=body
                )
            )
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(data)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Relay:
    """It also works as an HTTP proxy, though only to the one server."""

    def __init__(self, server):
        self.requests, self.failures, self.refuses = [], [], lambda request: False
        self._server, self._lock = urlsplit(server).netloc, threading.Lock()

    def fail_next(self, count, status=503, code="SlowDown"):
        self.failures += count * [(status, code)]

    def answer(self, request):
        with self._lock:
            self.requests.append(request)
            failure = self.failures and self.failures.pop()
        if failure := failure or (self.refuses(request) and (403, "AccessDenied")):
            status, code = failure
            return (
                status,
                {},
                f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(),
            )
        path = request.path.removeprefix(f"http://{self._server}")
        with closing(HTTPConnection(self._server)) as connection:
            connection.request(request.command, path, request.body, dict(request.headers))
            reply = connection.getresponse()
            headers = {name: value for name, value in reply.headers.items() if value != "chunked"}
            return reply.status, headers, reply.read()


@contextmanager
def relayed(server):
    relay = Relay(server)
    with serving(relay.answer) as relay.endpoint:
        yield relay
