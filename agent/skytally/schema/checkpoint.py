"""Signed checkpoints of a flight log's hash chain."""

from typing import Annotated

from msgspec import Meta, Struct

Hex32 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Hex64 = Annotated[str, Meta(pattern=r"^[0-9a-f]{128}\Z")]


class Checkpoint(Struct, frozen=True, kw_only=True):
    """A signed digest of the log up to `seq`. A copy at the station makes later alteration detectable."""

    flight_id: str
    seq: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    """The sequence number of the batch's last record."""
    digest: Hex32
    """The digest of that batch and, through the hash chain, of all earlier batches."""
    key: Hex32
    """The drone's public Ed25519 key."""
    signature: Hex64
