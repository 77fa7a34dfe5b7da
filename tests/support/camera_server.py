"""A mock network camera: MJPEG over HTTP on loopback, with the failure modes of real cameras."""

import struct
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np

from skytally.camera.factory import open_source
from support.external_services import find_free_port

STRIPE_INTENSITY = 200


def make_numbered_image(number):
    """Return noise seeded by `number`, with a bright bottom stripe that a truncated frame lacks."""
    image = np.random.default_rng(number).integers(0, 120, (240, 320, 3), np.uint8)
    image[-32:] = STRIPE_INTENSITY
    return image


def add_exif(jpeg, orientation, thumbnail=b""):
    entry = struct.pack(">HHIHH", 0x0112, 3, 1, orientation, 0)
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 1) + entry + bytes(4) + thumbnail
    return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:]


def read_all_frames(path):
    with closing(open_source(str(path))) as source:
        return list(source)


class CameraServer:
    """A context manager that serves `make_image(n)` as frame n. `frame_count` counts the frames.

    `mode` may be changed at any time: "running", "frozen" (repeats a frame), "black", or "hung" (stalls in
    mid-frame and keeps the connection open). `stop()` disconnects in mid-frame, and `start()` restarts the
    server at the same address.
    """

    def __init__(self, make_image=make_numbered_image, frames_per_s=20, tls_context=None):
        self._tls_context = tls_context
        self.make_image = make_image
        self.frames_per_s = frames_per_s
        self.port = find_free_port()
        self.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{self.port}/stream"
        self.mode = "running"
        self.frame_count = 0
        self._server = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        camera, self._stopped = self, threading.Event()

        class MjpegHandler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
                self.end_headers()
                camera._write_stream(self.wfile)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), MjpegHandler)
        if self._tls_context:
            self._server.socket = self._tls_context.wrap_socket(self._server.socket, server_side=True)
        self._server.handle_error = lambda *_: None  # a client disconnect is not an error
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        if self._server:
            self._stopped.set()
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def _write_stream(self, client):
        stopped = self._stopped
        while True:
            self.frame_count += self.mode != "frozen"
            image = self.make_image(self.frame_count)
            jpeg = cv2.imencode(".jpg", image * 0 if self.mode == "black" else image)[1].tobytes()
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            client.write(header.encode() + jpeg[: len(jpeg) // 2])
            while not stopped.wait(1 / self.frames_per_s) and self.mode == "hung":
                pass
            if stopped.is_set():
                return
            client.write(jpeg[len(jpeg) // 2 :] + b"\r\n")
