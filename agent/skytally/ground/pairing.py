"""The station's TLS certificate, and the pairing file of each drone.

- The generated certificate is never replaced, because every paired drone pins it.
- Pairing files are rewritten at each start, with the station's current addresses.
"""

import ipaddress
import logging
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from skytally.common.errors import InputError
from skytally.common.files import read_bytes, write_atomic
from skytally.common.names import validate_id
from skytally.ground.auth import STATION_USER, Credentials, write_secret_file
from skytally.ground.settings import LOOPBACK
from skytally.link.pairing import Pairing

logger = logging.getLogger(__name__)

CERTIFICATE_FILE = "station.crt"
KEY_FILE = "station.key"
PAIRING_DIRECTORY = "pairing"
_VALIDITY_PERIOD = datetime(1970, 1, 1), datetime(9999, 12, 31, 23, 59, 59)
"""Independent of the station's clock."""


@dataclass(frozen=True)
class ServerIdentity:
    """A certificate and its private key, loaded for serving."""

    cert_path: Path
    key_path: Path
    certificate: x509.Certificate
    context: ssl.SSLContext

    @property
    def fingerprint(self) -> str:
        """The certificate's SHA-256 fingerprint."""
        return self.certificate.fingerprint(hashes.SHA256()).hex(":").upper()


def load_identity(cert_path: Path, key_path: Path) -> ServerIdentity:
    """Load a PEM certificate and its unencrypted key. Raises `InputError` if either is invalid."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert_path, key_path, password="")
        certificate = x509.load_pem_x509_certificates(read_bytes(cert_path))[0]
    except (OSError, ValueError) as error:
        raise InputError(
            f"{cert_path} and {key_path}: not a PEM certificate and its unencrypted key ({error})"
        ) from error
    return ServerIdentity(cert_path, key_path, certificate, context)


def load_or_create_identity(directory: Path) -> ServerIdentity:
    """Load the certificate in the station's `directory`, generating a self-signed one if there is none."""
    cert_path, key_path = directory / CERTIFICATE_FILE, directory / KEY_FILE
    if not cert_path.exists():
        key = ec.generate_private_key(ec.SECP256R1())
        # The key is written first, so that a power loss cannot leave a certificate without its key.
        write_secret_file(key_path, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        write_atomic(cert_path, _build_certificate(key).public_bytes(Encoding.PEM))
        logger.info("Generated the TLS certificate %s", cert_path)
    return load_identity(cert_path, key_path)


def _build_certificate(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    """Build a server certificate that cannot sign others, so trusting it affects no other site."""
    name = x509.Name.from_rfc4514_string("CN=Skytally station")
    local_names = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address(LOOPBACK))]
    return (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *_VALIDITY_PERIOD)
        .add_extension(x509.SubjectAlternativeName(local_names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )


def write_pairing_files(
    directory: Path,
    credentials: Credentials,
    identity: ServerIdentity | None,
    hosts: Sequence[str],
    broker_port: int,
    upload_port: int | None,
) -> dict[str, Path]:
    """Write a pairing file for each drone in `credentials`, and return their paths by drone name."""
    paths = {}
    for drone, password in credentials.passwords.items():
        if drone == STATION_USER:
            continue
        pairing = Pairing(
            drone=drone,
            hosts=list(hosts),
            broker_port=broker_port,
            broker_password=password,
            upload_port=upload_port,
            token=credentials.upload_token,
            certificate=identity.certificate.public_bytes(Encoding.PEM).decode() if identity else None,
        )
        path = directory / PAIRING_DIRECTORY / f"{validate_id(drone, 'the drone name')}.json"
        try:
            write_secret_file(path, msgspec.json.format(msgspec.json.encode(pairing)) + b"\n")
        except InputError:
            # With a full disk, the station must still start and show the alerts of paired drones.
            logger.warning("Cannot update the pairing file of %s", drone, exc_info=True)
        else:
            paths[drone] = path
    return paths
