"""The flight log: append-only, checksummed, hash-chained and signed, as specified in docs/log-format.md."""
