import zlib

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from skytally.flightlog.batch import (
    INITIAL_CHAIN_HASH,
    MARKER,
    Batch,
    find_batches,
    is_torn_write,
    pack_batch,
)
from skytally.flightlog.keys import has_valid_signature
from skytally.schema.records import Event
from support.flights import SIGNING_KEY

TEXT_LISTS = st.lists(st.text(max_size=200), min_size=1, max_size=8)


def build_events(texts):
    return [Event(seq=seq, kind="note", text=text) for seq, text in enumerate(texts, 1)]


def build_batch(texts) -> Batch:
    lines = list(map(msgspec.json.encode, build_events(texts)))
    return pack_batch(lines, range(1, len(lines) + 1), INITIAL_CHAIN_HASH, "f", SIGNING_KEY, seal=False)


@given(TEXT_LISTS)
def test_any_text_round_trips(texts):
    decoded = [(offset, batch.decode_records()) for offset, batch in find_batches(build_batch(texts).data)]
    assert decoded == [(0, build_events(texts))]


@given(st.lists(st.tuples(st.binary(max_size=80), st.booleans(), TEXT_LISTS), max_size=5))
def test_batches_are_found_between_arbitrary_bytes(sections):
    data, expected = b"", []
    for garbage, has_false_marker, texts in sections:
        expected.append(build_batch(texts))
        data += MARKER * has_false_marker + garbage + expected[-1].data
    assert [batch for _, batch in find_batches(data)] == expected


def test_every_single_bit_flip_is_detected():
    data = build_batch(["a note"]).data
    for bit_index in range(8 * len(data)):
        corrupted = bytearray(data)
        corrupted[bit_index // 8] ^= 1 << bit_index % 8
        assert not list(find_batches(bytes(corrupted)))


def test_truncation_is_a_torn_write_and_bit_flip_is_not():
    data = build_batch(["a note"]).data
    assert all(is_torn_write(data[:length]) for length in range(len(data)))
    assert not is_torn_write(data[:110] + bytes([data[110] ^ 1]) + data[111:])


def test_checkpoint_signature_is_invalid_for_another_flight_id():
    batch = build_batch(["a note"])
    assert has_valid_signature(batch.build_checkpoint("f"))
    assert not has_valid_signature(batch.build_checkpoint("g"))


def test_highly_compressible_records_round_trip():
    texts = ["a" * 1_000_000]
    assert build_batch(texts).decode_records() == build_events(texts)


def test_decompression_bomb_is_rejected():
    data = build_batch(["a note"]).data
    assert (
        Batch.from_bytes(data[:100] + zlib.compress(b"\n" * 50_000_000) + data[-68:]).decompress_body() == b""
    )


def test_undecodable_line_does_not_affect_other_records():
    valid_line = msgspec.json.encode(Event(seq=2, kind="note"))
    batch = pack_batch(
        [b'{"type":"novel"}', valid_line], range(1, 3), INITIAL_CHAIN_HASH, "f", SIGNING_KEY, seal=False
    )
    assert [record.seq for record in batch.decode_records()] == [2]
