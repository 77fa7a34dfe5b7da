"""The FFmpeg options that verify a camera's TLS certificate, before its password is sent."""

import ssl
from pathlib import Path

from cryptography import x509

from skytally.common.errors import InputError
from skytally.common.files import read_bytes

_MAX_CERTIFICATE_BYTES = 1 << 16
_DEBIAN_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"


def build_tls_options(certificate_path: Path | None) -> dict[str, str]:
    """Return options that trust only the PEM certificate at `certificate_path`, or else the system's CAs.

    Raises InputError if the file is not a certificate, or has no name that FFmpeg can verify.
    """
    if certificate_path is None:
        # The GnuTLS library in PyAV's wheel looks for the system's CAs only at Red Hat's path.
        return {"tls_verify": "1", "ca_file": ssl.get_default_verify_paths().cafile or _DEBIAN_CA_FILE}
    try:
        certificate = x509.load_pem_x509_certificate(read_bytes(certificate_path, _MAX_CERTIFICATE_BYTES))
    except ValueError as error:
        raise InputError(
            f"--camera-cert {certificate_path} is not a PEM certificate. "
            "Convert a DER file with: openssl x509 -inform der -in FILE -out camera.pem"
        ) from error
    # A camera's certificate rarely names the address that it has on the aircraft, so expect its own name.
    name = _get_server_name(certificate)
    if name is None:
        raise InputError(
            f"--camera-cert {certificate_path} has neither a subjectAltName nor a host name as its common "
            "name, so it cannot be verified: generate a certificate with a host name on the camera"
        )
    return {"tls_verify": "1", "ca_file": str(certificate_path), "verifyhost": name}


def _get_server_name(certificate: x509.Certificate) -> str | None:
    """Return a name that GnuTLS matches with `certificate`. It never matches an IP address with the CN."""
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            for name in extension.value:
                if isinstance(name, x509.DNSName | x509.IPAddress):
                    return str(name.value)
    common_names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return next((str(name.value) for name in common_names if str(name.value).strip("0123456789.")), None)
