"""Certificate verification, against TLS servers on loopback."""

import ipaddress
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from skytally.camera.drivers import create_stream_driver
from skytally.camera.factory import open_source
from skytally.common.errors import InputError
from support.camera_server import CameraServer

LOOPBACK_NAME = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))


def create_certificate(path, common_name="IP Camera", alternative_name=None):
    """Write a self-signed certificate to `path`, and return a server context that presents it."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={common_name}")
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, datetime(2020, 1, 1), datetime(2120, 1, 1)
    )
    if alternative_name:
        builder = builder.add_extension(x509.SubjectAlternativeName([alternative_name]), critical=False)
    pem, key_path = serialization.Encoding.PEM, path.with_suffix(".key")
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    key_path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, key_path)
    return context


def capture_request(context, scheme, certificate_path):
    """Connect a driver to a server that never responds. Return the request and the driver's error."""

    def receive_request():
        with suppress(OSError), context.wrap_socket(listener.accept()[0], server_side=True) as connection:
            return connection.recv(4096)
        return b""

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as executor:
        listener.settimeout(60)
        request = executor.submit(receive_request)
        url = f"{scheme}://admin:hunter2@127.0.0.1:{listener.getsockname()[1]}/main?token=hunter2"
        with pytest.raises(OSError, match="cannot be opened") as error:
            next(create_stream_driver(url, certificate_path)())
        return request.result(), str(error.value)


@pytest.mark.parametrize("scheme", ["https", "rtsps"])
@pytest.mark.parametrize("trusted_name", [None, "other.pem"])
def test_untrusted_server_receives_no_request(tmp_path, scheme, trusted_name):
    context = create_certificate(tmp_path / "camera.pem", alternative_name=LOOPBACK_NAME)
    create_certificate(tmp_path / "other.pem", alternative_name=LOOPBACK_NAME)
    request, message = capture_request(context, scheme, trusted_name and tmp_path / trusted_name)
    assert request == b""
    assert "--camera-cert" in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    "alternative_name",
    [None, x509.DNSName("camera.invalid"), x509.IPAddress(ipaddress.ip_address("127.0.0.9"))],
)
def test_own_certificate_is_trusted_at_any_address(tmp_path, alternative_name):
    path = tmp_path / "camera.pem"
    context = create_certificate(path, alternative_name=alternative_name)
    assert capture_request(context, "rtsps", path)[0].startswith(b"OPTIONS ")
    assert capture_request(context, "https", path)[0].startswith(b"GET /main")


def test_certificate_in_system_store_gives_frames(tmp_path, monkeypatch):
    context = create_certificate(tmp_path / "camera.pem", alternative_name=LOOPBACK_NAME)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "camera.pem"))
    with (
        CameraServer(tls_context=context) as camera,
        closing(create_stream_driver(camera.url, None)()) as frames,
    ):
        assert next(frames).shape == (240, 320, 3)


@pytest.mark.parametrize(("name", "message"), [("camera.key", "not a PEM"), ("camera.pem", "subjectAltName")])
def test_unusable_certificate_file_raises_input_error(tmp_path, name, message):
    create_certificate(tmp_path / "camera.pem", common_name="127.0.0.1")
    with pytest.raises(InputError, match=message):
        open_source("https://127.0.0.1/main", tmp_path / name)
