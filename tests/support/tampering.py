"""Modify a test's flight log as someone with access to the card could, to check that the audit detects it."""

import shutil
import zlib

from skytally.flightlog.batch import INITIAL_CHAIN_HASH, Batch, pack_batch
from skytally.flightlog.directory import HEADER_BACKUP_FILE, get_segment_path, list_segments
from skytally.flightlog.reader import iter_batches, read_flight_header


def read_batches(directory) -> list[Batch]:
    return [batch for path in list_segments(directory) for batch in iter_batches(path)]


def copy_flight(directory, parent_directory):
    return shutil.copytree(directory, parent_directory / directory.name)


def rewrite_log(directory, contents):
    """Replace all segments with one that concatenates `contents`, a list of batches or bytes."""
    for path in list_segments(directory):
        path.unlink()
    data = b"".join(item.data if isinstance(item, Batch) else item for item in contents)
    get_segment_path(directory, 1).write_bytes(data)


def repack_batch(batch: Batch, lines, flight_id, key, previous_hash=None) -> Batch:
    seqs = range(batch.first_seq, batch.last_seq + 1)
    return pack_batch(lines, seqs, previous_hash or batch.previous_hash, flight_id, key, batch.has_seal)


def edit_batch(batch: Batch, edit_lines, key) -> bytes:
    """Apply `edit_lines` and recompute the checksums, keeping the original public key and signature."""
    data = bytearray(
        repack_batch(batch, edit_lines(batch.decompress_body().splitlines()), "", key).data[:-68]
    )
    data[64:96] = batch.public_key
    data[96:100] = zlib.crc32(data[:96]).to_bytes(4, "big")
    data += batch.data[-68:-4]
    return bytes(data) + zlib.crc32(data).to_bytes(4, "big")


def re_sign_log(directory, key, edit_line=lambda line: line):
    """Apply `edit_line` to every record and rebuild the chain with `key`, so it is internally consistent."""
    flight_id, chain_hash = read_flight_header(directory).flight_id, INITIAL_CHAIN_HASH
    forged_batches: list[Batch] = []
    for batch in read_batches(directory):
        lines = list(map(edit_line, batch.decompress_body().splitlines()))
        forged_batches.append(repack_batch(batch, lines, flight_id, key, chain_hash))
        chain_hash = forged_batches[-1].chain_hash
    rewrite_log(directory, forged_batches)
    (directory / HEADER_BACKUP_FILE).write_bytes(forged_batches[0].data)
