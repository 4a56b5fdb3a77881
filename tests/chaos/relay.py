"""A loopback relay between one replica and the database, which can cut them apart."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


@contextmanager
def serving(server):
    with server:
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self._target_port = target_port
        self._upward, self._downward = threading.Event(), threading.Event()
        self._generation = 0
        self.mend()

    def stall(self, *, replies_only=False):
        """Bytes wait, and arrive late. With `replies_only`, a commit lands and its writer cannot tell."""
        self._downward.clear()
        if not replies_only:
            self._upward.clear()

    def reset(self):
        """Closes the present connections, and drops the bytes that wait."""
        self._generation += 1

    def mend(self):
        self._upward.set()
        self._downward.set()

    def finish_request(self, replica, _address):
        generation = self._generation
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._target_port)) as database:
            routes = {replica: (database, self._upward), database: (replica, self._downward)}
            for end in routes:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while generation == self._generation:
                sources = [source for source, (_, gate) in routes.items() if gate.is_set()]
                for source in select.select(sources, [], [], 0.05)[0]:
                    sink, gate = routes[source]
                    if gate.is_set():
                        if not (data := source.recv(65536)):
                            return
                        sink.sendall(data)
