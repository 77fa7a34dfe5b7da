"""How the MQTT and HTTPS clients authenticate a station, and at which hosts they look for it.

- A station's own certificate is pinned: the server must present exactly that certificate, and prove in the
  handshake that it has the private key. Dates and host names are not checked, because a board may boot with
  any date, and a field laptop's address changes.
- A certificate authority, or the system's store, gets standard verification, with dates and host names.
- No credential is sent before the check, so it is safe to try every host that a pairing file lists.
"""

import codecs
import logging
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from skytally.common.errors import InputError
from skytally.common.files import read_bytes
from skytally.link.pairing import MAX_PAIRING_BYTES, read_pairing

logger = logging.getLogger(__name__)

T = TypeVar("T")


class CertificateMismatchError(ConnectionError):
    """The server's certificate is not the pinned one."""


class TlsClientConfig(NamedTuple):
    context: ssl.SSLContext
    hosts: list[str]
    """The hosts at which to look for the station, in order."""


def load_client_config(host: str, ca_file: Path | None, *, keep_system_cas: bool = False) -> TlsClientConfig:
    """Return the TLS configuration for the station at `host`. Raises `InputError` if `ca_file` is invalid.

    `ca_file` is a pairing file, the station's PEM certificate, or PEM certificate authorities. Those replace
    the system's, unless `keep_system_cas` is set.
    """
    if ca_file is None:
        return TlsClientConfig(ssl.create_default_context(), [host])
    contents = read_bytes(ca_file, MAX_PAIRING_BYTES)
    try:
        if contents.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
            pairing = read_pairing(ca_file)
            certificate = x509.load_pem_x509_certificate((pairing.certificate or "").encode())
            hosts = list(dict.fromkeys([host, *pairing.hosts]))
            return TlsClientConfig(_create_pinned_context(certificate, ca_file), hosts)
        certificates = x509.load_pem_x509_certificates(contents)
        if len(certificates) == 1 and _is_server_certificate(certificates[0]):
            return TlsClientConfig(_create_pinned_context(certificates[0], ca_file), [host])
        context = ssl.create_default_context(cafile=ca_file)
    except (ValueError, OSError) as error:
        raise InputError(f"{ca_file}: not a readable PEM certificate") from error
    if keep_system_cas:
        context.load_default_certs()
    return TlsClientConfig(context, [host])


def _is_server_certificate(certificate: x509.Certificate) -> bool:
    """Return whether `certificate` names a host. A certificate authority's does not."""
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return False
    return any(isinstance(name, x509.DNSName | x509.IPAddress) for name in names)


def _create_pinned_context(certificate: x509.Certificate, source_path: Path) -> ssl.SSLContext:
    pinned_der = certificate.public_bytes(Encoding.DER)

    class PinnedSocket(ssl.SSLSocket):
        def do_handshake(self, block: bool = False) -> None:
            super().do_handshake(block)
            if self.getpeercert(binary_form=True) != pinned_der:
                self.close()
                raise CertificateMismatchError(
                    f"its certificate is not the one in {source_path}; if the station is new, pair again"
                )

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # `PinnedSocket` replaces chain verification.
    context.sslsocket_class = PinnedSocket
    return context


def connect_to_any(hosts: Sequence[str], connect: Callable[[str], T]) -> tuple[str, T]:
    """Return the first of `hosts` for which `connect` succeeds, and its result.

    If none does, raise a certificate mismatch if there was one, or else the first host's error.
    """
    errors: list[OSError | UnicodeError] = []
    for host in hosts:
        try:
            return host, connect(host)
        except (OSError, UnicodeError) as error:
            logger.debug("Cannot connect to %s: %s", host, error)
            errors.append(error)
    raise next((error for error in errors if isinstance(error, CertificateMismatchError)), errors[0])
