"""The drone's Ed25519 signing key, checkpoint signatures, and the registry of each flight's key.

- The private key is a PEM file that only its owner can read. It is never replaced.
- The public key is stored next to it as one line of hexadecimal, for auditors to copy.
- A re-signed log is internally consistent. The registry is stored apart from the logs, so an audit on the
  same machine detects one without any option. It is best effort: not synced, and never required to fly.
"""

import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from skytally.common.errors import InputError
from skytally.common.files import read_bytes, sync_directory
from skytally.schema.checkpoint import Checkpoint
from skytally.schema.records import FlightHeader

logger = logging.getLogger(__name__)

SigningKey = Ed25519PrivateKey
MAX_KEY_FILE_BYTES = 1 << 20


def get_default_key_path() -> Path:
    """Return the default private key path. It follows the XDG convention on macOS and Windows too."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "skytally" / "drone.key"


def get_public_key_path(private_key_path: Path) -> Path:
    return private_key_path.with_name(f"{private_key_path.name}.pub")


def get_public_key_hex(key: SigningKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def load_or_create_key(path: Path | None = None, *, live: bool = False) -> SigningKey:
    """Load the private key at `path`, or at the default path, creating it first if it does not exist.

    Raise InputError if the file is not a valid key or cannot be created. With `live`, a key that cannot be
    created is replaced by an ephemeral one, which lasts until the process exits.
    """
    path = path or get_default_key_path()
    try:
        if not path.exists():
            _create_key_file(path)
    except OSError as error:
        if live:
            logger.warning("%s: cannot create the key; signing with an ephemeral key", path, exc_info=True)
            return SigningKey.generate()
        raise InputError(f"cannot create the key {path}: {error.strerror}") from error
    key = _read_key_file(path)
    try:
        if not get_public_key_path(path).exists():
            _create_file_atomically(get_public_key_path(path), f"{get_public_key_hex(key)}\n".encode(), 0o644)
    except OSError:  # the public key file is optional, and the key may be on a read-only disk
        logger.info("%s: cannot write the public key", get_public_key_path(path), exc_info=True)
    return key


def build_signed_message(flight_id: str, seq: int, digest: bytes) -> bytes:
    """Build the bytes that a batch's signature covers. `flight_id` prevents replay in another flight."""
    return b"skytally head 1\n" + seq.to_bytes(8, "big") + digest + flight_id.encode()


def has_valid_signature(checkpoint: Checkpoint) -> bool:
    """Return whether the signature of `checkpoint` verifies under the public key that it contains."""
    message = build_signed_message(checkpoint.flight_id, checkpoint.seq, bytes.fromhex(checkpoint.digest))
    public_key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(checkpoint.key))
    try:
        public_key.verify(bytes.fromhex(checkpoint.signature), message)
    except InvalidSignature:
        return False
    return True


def _create_key_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    get_public_key_path(path).unlink(missing_ok=True)  # it belongs to a deleted private key
    pem = SigningKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    _create_file_atomically(path, pem, 0o600)
    logger.info("%s: created a new signing key", path)


def _create_file_atomically(path: Path, data: bytes, mode: int) -> None:
    """Create `path` unless it exists. If two processes race, the first wins and both use its file."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as temporary, suppress(FileExistsError):
        temporary.write(data)
        temporary.flush()
        os.fsync(temporary.fileno())
        Path(temporary.name).chmod(mode)
        os.link(temporary.name, path)
    sync_directory(path.parent)


def _read_key_file(path: Path) -> SigningKey:
    message = f"{path}: not an Ed25519 private key in PEM form without a password"
    try:
        key = serialization.load_pem_private_key(read_bytes(path, MAX_KEY_FILE_BYTES), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(message) from None  # the parser's message may quote the key file
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(message)
    return key


_REGISTRY_ERRORS = (OSError, RuntimeError)  # Path.home raises RuntimeError for a user with no home directory


def register_flight_key(flight: FlightHeader, public_key_hex: str) -> None:
    """Append `public_key_hex` to the registry as the key of `flight`. A failure is logged, not raised."""
    if public_key_hex in read_registered_keys(flight):
        return
    try:
        path = _get_registry_path()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.open("ab") as file:
            # The leading newline terminates a line that a power loss truncated.
            file.write(b"\n" + public_key_hex.encode() + _build_line_suffix(flight))
    except _REGISTRY_ERRORS:
        logger.warning("Cannot register the key of flight %s", flight.flight_id, exc_info=True)


def read_registered_keys(flight: FlightHeader) -> set[str]:
    """Return the hexadecimal public keys registered for the drone name and flight ID of `flight`."""
    suffix = _build_line_suffix(flight)
    try:
        with _get_registry_path().open("rb") as file:
            lines = [line for line in file if line.endswith(suffix)]
    except FileNotFoundError:  # this machine has signed no flight
        return set()
    except _REGISTRY_ERRORS:
        logger.info("Cannot read the key registry", exc_info=True)
        return set()
    return {line.removesuffix(suffix).decode(errors="replace") for line in lines}


def _build_line_suffix(flight: FlightHeader) -> bytes:
    return f" {flight.drone}/{flight.flight_id}\n".encode()


def _get_registry_path() -> Path:
    return get_default_key_path().with_name("flown.txt")
