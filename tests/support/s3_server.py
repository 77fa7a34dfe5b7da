"""A real S3 server: SeaweedFS, on loopback, with its telemetry off."""

import http.client
import json
import os
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support.external_services import find_free_port, is_port_listening, require_program, wait_until

ACCESS_KEY_ID, SECRET_ACCESS_KEY = "tester", "not-a-real-secret"


def isolate_aws_settings(endpoint_url, directory, patch: pytest.MonkeyPatch):
    """Replace the developer's AWS and proxy settings with `endpoint_url` and files in `directory`."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            patch.delenv(name)
    patch.setenv("AWS_ENDPOINT_URL", endpoint_url)
    patch.setenv("AWS_CONFIG_FILE", str(directory / "config"))
    patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(directory / "credentials"))


class SeaweedFsServer:
    """A server process that stores its data in `directory`."""

    def __init__(self, directory):
        executable = require_program("weed")
        ports = {
            f"{service}.port{suffix}": find_free_port()
            for service in ("master", "volume", "filer", "s3")
            for suffix in ("", ".grpc")
        }
        identity = {
            "name": "tester",
            "credentials": [{"accessKey": ACCESS_KEY_ID, "secretKey": SECRET_ACCESS_KEY}],
            "actions": ["Admin"],
        }
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": directory,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 16,
            "volume.max": 100,
            "volume.minFreeSpace": "0",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": directory / "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [executable, "server", *(f"-{name}={value}" for name, value in options.items())]
        with (directory / "weed.log").open("w") as log_file:
            self._process = subprocess.Popen(command, cwd=directory, stdout=log_file, stderr=log_file)
        self._ports = ports.values()
        self.port = ports["s3.port"]
        self.url = f"http://127.0.0.1:{self.port}"

    def wait_until_listening(self):
        wait_until(lambda: is_port_listening(self.port), 120)

    def stop(self):
        self._process.kill()
        self._process.wait()
        for port in self._ports:  # no option changes the path of these sockets
            for socket_path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                socket_path.unlink()


@contextmanager
def serve_without_conditional_writes(upstream_port):
    """Yield the URL of a proxy to `upstream_port` that answers 501 to If-None-Match, like Backblaze B2."""

    class ProxyHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if "If-None-Match" in self.headers:
                status, data = 501, b"<Error><Code>NotImplemented</Code></Error>"
            else:
                with closing(http.client.HTTPConnection("127.0.0.1", upstream_port)) as upstream:
                    upstream.request(self.command, self.path, body, dict(self.headers))
                    response = upstream.getresponse()
                    status, data = response.status, response.read()
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_PUT = do_DELETE = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
