"""MQTT topic names, the message kinds that each end may publish, and the payload codec.

Every received payload is untrusted: decoding returns the requested type or raises `InvalidMessageError`.
"""

from typing import TypeVar

import msgspec

from skytally.common.errors import InputError
from skytally.common.names import validate_id
from skytally.schema.messages import WIRE_VERSION, VersionedMessage

TOPIC_ROOT = "skytally"
DRONE_MESSAGE_KINDS = ("status", "summary", "record", "chunk", "head", "taken", "ping")
STATION_MESSAGE_KINDS = ("receipt", "ack", "label", "review", "reference")
ANNOTATION_KINDS = ("label", "review", "reference")
MAX_MESSAGE_BYTES = 256 << 10
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

MessageT = TypeVar("MessageT", bound=VersionedMessage)


class InvalidMessageError(Exception):
    """A received message is unusable. The receiver counts the rejection and continues."""


def build_topic(drone: str, kind: str) -> str:
    return f"{TOPIC_ROOT}/{drone}/{kind}"


def split_topic(topic_name: str) -> tuple[str, str]:
    """Return the drone name and message kind, or two empty strings if `topic_name` is not Skytally's."""
    match topic_name.split("/"):
        case [root, drone, kind] if root == TOPIC_ROOT:
            return drone, kind
    return "", ""


def validate_message_id(identifier: str, description: str) -> str:
    """Return `identifier` if it is valid. Otherwise raise `InvalidMessageError`, naming `description`."""
    try:
        return validate_id(identifier, description)
    except InputError as error:
        raise InvalidMessageError(str(error)) from error


def decode_message(payload: bytes, message_type: type[MessageT]) -> MessageT:
    """Parse the JSON `payload` as `message_type`. A valid payload is parsed once.

    Raises `InvalidMessageError` if it is malformed, does not match the type or has another protocol version.
    """
    try:
        try:
            message = msgspec.json.decode(payload, type=message_type)
        except _DECODE_ERRORS:
            # Another version may have another schema, so a version mismatch is the error to report.
            _check_version(msgspec.json.decode(payload, type=VersionedMessage))
            raise
    except _DECODE_ERRORS as error:
        raise InvalidMessageError(str(error)[:200]) from error
    _check_version(message)
    return message


def encode_message(message: object) -> bytes:
    return msgspec.json.encode(message)


def _check_version(message: VersionedMessage) -> None:
    if message.version != WIRE_VERSION:
        raise InvalidMessageError(
            f"version {str(message.version)[:20]}, where this Skytally reads {WIRE_VERSION}"
        )
