"""A TCP relay whose link can be cut or frozen. It runs in threads, so a blocked event loop doesn't stop it."""

import itertools
import socket
import threading
import time
from contextlib import suppress

from .ports import free_port


class Wire:
    def __init__(self, *targets):
        """With several targets it is a balancer, and gives each new connection to the next."""
        self.retarget(*targets)
        self._bytes_per_second = None
        self._listener = socket.create_server(("127.0.0.1", free_port()), backlog=1024)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.accepted = 0
        self._sockets = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._refusing = False
        self._lose_reply_to = self._banned = None
        self._openings = {}
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self._flowing.set()

    def retarget(self, *targets):
        self._targets = itertools.cycle([(host, int(port)) for host, _, port in (t.rpartition(":") for t in targets)])

    def throttle(self, bytes_per_second):
        """What the target sends. None lifts it."""
        self._bytes_per_second = bytes_per_second

    def freeze(self):
        self._flowing.clear()

    def cut(self):
        self._refusing = True
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def cut_those_that_sent(self, marker):
        """Cut, now and from now on, the connections whose first bytes hold the marker."""
        self._banned = marker
        for each, opening in list(self._openings.items()):
            if marker in opening:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._refusing = False
        self._flowing.set()

    def lose_reply_to(self, request_bytes):
        """Deliver the next request that holds these bytes, and drop what comes back on that connection."""
        self._lose_reply_to = request_bytes

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.accepted += 1
                threading.Thread(target=self._carry, args=(client,), daemon=True).start()

    def _carry(self, client):
        with client, suppress(OSError):
            if self._refusing:
                return
            with socket.create_connection(next(self._targets)) as server:
                deaf = threading.Event()
                self._sockets |= {client, server}
                back = threading.Thread(target=self._pump, args=(server, client, deaf, False), daemon=True)
                back.start()
                self._pump(client, server, deaf, True)
                back.join()
                self._sockets -= {client, server}
                self._openings.pop(client, None)

    def _pump(self, source, sink, deaf, outbound):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(65536)) and self._flowing.wait() and not self._refusing:
                if outbound and source not in self._openings:
                    self._openings[source] = data[:2048]
                    if self._banned and self._banned in data:
                        break
                if outbound and self._lose_reply_to and self._lose_reply_to in data:
                    self._lose_reply_to = None
                    deaf.set()
                while not outbound and data and (rate := self._bytes_per_second):
                    sink.sendall(data[: rate // 50])
                    data = data[rate // 50 :]
                    time.sleep(0.02)
                if outbound or not deaf.is_set():
                    sink.sendall(data)
        self._flowing.wait()
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
