"""MAVLink 2 signatures, without a clock.

The board's clock may be wrong at boot. A timestamp in the past is rejected, and one in the future would
advance the autopilot's own and lock out the ground station. So the agent continues from the latest timestamp
that it has verified.
"""

import hashlib
import hmac
import re

from skytally.common.errors import InputError

_SIGNATURE_SIZE = _TIMESTAMP_SIZE = 6
_MAX_NEW_STREAM_AGE = 6_000_000
"""One minute, in the timestamp's units of 10 µs."""


def derive_signing_key(secret: str) -> bytes:
    """Return the 32-byte key for `secret`: 64 hexadecimal digits, or a passphrase as in MAVProxy.

    Raises InputError if `secret` is blank.
    """
    if not secret.strip():
        raise InputError("--mavlink-key is empty: give the passphrase, or the key as 64 hexadecimal digits")
    if re.fullmatch(r"\s*[0-9a-fA-F]{64}\s*", secret):
        return bytes.fromhex(secret)
    return hashlib.sha256(secret.encode(errors="surrogateescape")).digest()


class SignatureVerifier:
    """Rejects forged and replayed packets.

    pymavlink's verifier stores a timestamp before it checks the signature. The CRC does not cover the
    timestamp, so one corrupt bit there would reject every later packet.
    """

    def __init__(self, key: bytes) -> None:
        self._key = key
        self.latest_timestamp = 0
        self._timestamp_by_stream: dict[tuple[int, int, int], int] = {}

    def verify_packet(self, packet: bytes, source: tuple[int, int]) -> bool:
        """Return whether the signed `packet`, from the component `source`, is authentic and new."""
        signed_bytes, signature = packet[:-_SIGNATURE_SIZE], packet[-_SIGNATURE_SIZE:]
        if not hmac.compare_digest(hashlib.sha256(self._key + signed_bytes).digest()[:6], signature):
            return False
        timestamp = int.from_bytes(signed_bytes[-_TIMESTAMP_SIZE:], "little")
        stream = (*source, signed_bytes[-_TIMESTAMP_SIZE - 1])  # the last is the link ID
        if timestamp <= self._timestamp_by_stream.get(stream, self.latest_timestamp - _MAX_NEW_STREAM_AGE):
            return False
        self._timestamp_by_stream[stream] = timestamp
        self.latest_timestamp = max(self.latest_timestamp, timestamp)
        return True
