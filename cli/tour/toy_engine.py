"""A program that streams a few words, and tells of itself and of its requests as llama-server does."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = [b"every ", b"request ", b"gets ", b"its ", b"whole ", b"answer"]
_answering: set[object] = set()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        reply = {
            "/health": {"status": "ok"},
            "/v1/models": {"data": [{"id": "toy", "owned_by": "llamacpp"}]},
            "/props": {"endpoint_slots": True},
            "/slots": [{"is_processing": bool(_answering)}],
        }.get(self.path)
        self._begin(200 if reply else 404)
        self.wfile.write(json.dumps(reply).encode())

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/v1/completions":
            return self._begin(404)
        _answering.add(self)
        try:
            self._begin(200)
            for word in WORDS:
                time.sleep(0.02)
                self.wfile.write(word)
        finally:
            _answering.remove(self)

    def log_message(self, format: str, *args: object) -> None:
        """The demo has the terminal."""

    def _begin(self, status: int) -> None:
        self.send_response(status)
        self.end_headers()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # A caller may hang up.
            sys.excepthook(*sys.exc_info())


if __name__ == "__main__":
    _Server(("127.0.0.1", int(sys.argv[1])), _Handler).serve_forever()
