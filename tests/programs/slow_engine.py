"""A WSGI engine that counts nothing. A request runs until the file that it names exists.

As a program it serves one connection at a time. With `threads` it serves several, and on SIGTERM either dies or,
with `graceful`, closes its port and finishes its requests. With `lingers` it then never exits.
"""

import json
import signal
import socketserver
import sys
import threading
import time
from pathlib import Path
from wsgiref.simple_server import WSGIServer, make_server


def app(environ, respond):
    if environ["PATH_INFO"] == "/v1/models":
        respond("200 OK", [])
        yield json.dumps({"data": [{"id": "slow"}]}).encode()
    elif environ["PATH_INFO"] == "/v1/completions":
        gate = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))["until"]
        respond("200 OK", [])
        yield b"data: {}\n"
        while not Path(gate).exists():
            time.sleep(0.01)
        yield b'data: {"choices": [{"finish_reason": "length"}]}\n'
    else:
        respond("404 Not Found", [])


class Threading(socketserver.ThreadingMixIn, WSGIServer):
    pass


if __name__ == "__main__":
    with make_server("127.0.0.1", int(sys.argv[1]), app, Threading if "threads" in sys.argv else WSGIServer) as server:
        server.RequestHandlerClass.log_message = lambda *_: None
        if "graceful" in sys.argv:
            signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
        print("serving", flush=True)
        server.serve_forever(0.02)
    if "lingers" in sys.argv:
        threading.Event().wait()
