"""A loopback TCP proxy that simulates a poor radio link: limited bandwidth, latency, stalls, disconnects."""

import queue
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

THROTTLED_READ_BYTES = 256


class LossyTcpProxy:
    """A proxy for `broker_url`. Use it as a context manager, and connect a drone to its `url`.

    Its buffer is unbounded, which is the worst case for a find queued behind images.
    """

    def __init__(self, broker_url, kbit_s=None, delay_s=0.0):
        self._broker_address = ("127.0.0.1", urlsplit(broker_url).port)
        self.kbit_s, self.delay_s = kbit_s, delay_s
        self.bytes_from_drone = 0
        self._server = socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self._server.getsockname()[1]}"
        self._forwarding_enabled = threading.Event()
        self._sockets = []
        self._sockets_lock = threading.Lock()
        self.restore_traffic()

    def __enter__(self):
        _start_thread(self._accept_connections)
        return self

    def __exit__(self, *_):
        self.drop_connections()
        _close_socket(self._server)

    def stall_traffic(self):
        """Buffer all traffic without closing the connections."""
        self._forwarding_enabled.clear()

    def drop_connections(self):
        """Discard buffered traffic, close the connections and refuse new ones."""
        with self._sockets_lock:
            self._is_disconnected = True
            while self._sockets:
                _close_socket(self._sockets.pop())
        self._forwarding_enabled.set()

    def restore_traffic(self):
        """End a stall or a disconnection."""
        self._is_disconnected = False
        self._forwarding_enabled.set()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                drone, _ = self._server.accept()
                with self._sockets_lock:
                    self._connect_to_broker(drone)

    def _connect_to_broker(self, drone):
        try:
            if self._is_disconnected:
                raise ConnectionRefusedError
            broker = socket.create_connection(self._broker_address)
        except OSError:
            _close_socket(drone)
            return
        self._sockets += [drone, broker]
        for source, sink in ((drone, broker), (broker, drone)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transit_queue = queue.Queue()
            _start_thread(self._read_source, source, transit_queue, source is drone)
            _start_thread(self._write_sink, transit_queue, sink)

    def _read_source(self, source, transit_queue, is_from_drone):
        with suppress(OSError):
            while data := source.recv(THROTTLED_READ_BYTES if self.kbit_s else 1 << 16):
                self.bytes_from_drone += len(data) * is_from_drone
                transit_queue.put((time.monotonic() + self.delay_s, data))
        transit_queue.put(None)

    def _write_sink(self, transit_queue, sink):
        busy_until_s = 0.0
        with suppress(OSError):
            for due_s, data in iter(transit_queue.get, None):
                if not self._forwarding_enabled.is_set():
                    self._forwarding_enabled.wait()
                    busy_until_s = time.monotonic()
                busy_until_s = max(busy_until_s, due_s) + (
                    len(data) / (self.kbit_s * 125) if self.kbit_s else 0
                )
                time.sleep(max(0.0, busy_until_s - time.monotonic()))
                sink.sendall(data)
        _close_socket(sink)


def _start_thread(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()


def _close_socket(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
