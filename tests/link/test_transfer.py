"""Chunking, reassembly and scheduling under loss, duplication and reordering."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skytally.link import transfer
from skytally.link.outbox import Outbox
from skytally.link.protocol import InvalidMessageError
from skytally.link.transfer import ChunkAssembler, TransferScheduler, decode_chunk, encode_chunk
from skytally.schema.messages import RecordAck
from skytally.schema.records import Find, ImageRecord


@given(st.binary(min_size=1, max_size=300), st.integers(1, 50), st.lists(st.integers(0, 299)))
def test_assembler_returns_payload_or_prefix_length_for_chunks_in_any_order(
    payload, size_bytes, random_offsets
):
    assembler, result = ChunkAssembler(), 0
    pending_offsets = [offset % len(payload) for offset in random_offsets]
    while isinstance(result, int):
        offset, previous_length = pending_offsets.pop() if pending_offsets else result, result
        result = assembler.add_chunk(
            "heron", *decode_chunk(encode_chunk("f", 1, payload, offset, size_bytes))
        )
        assert result == payload or result == (
            max(previous_length, offset + size_bytes) if offset <= previous_length else previous_length
        )


@given(st.lists(st.integers(1, 9000), min_size=1, max_size=4), st.floats(0, 0.6), st.integers(0, 1000))
def test_scheduler_delivers_every_image_despite_loss_and_station_restarts(sizes, loss_probability, seed):
    rng, outbox, scheduler, assembler = (
        random.Random(seed),
        Outbox(Path("f")),
        TransferScheduler(),
        ChunkAssembler(),
    )
    jpegs = {seq: rng.randbytes(size_bytes) for seq, size_bytes in enumerate(sizes, 1)}
    for seq, jpeg in jpegs.items():
        outbox.add_record(ImageRecord(seq=seq, name=f"check-{seq}.jpg", sha256="", size_bytes=len(jpeg)))
    outbox.jpegs, received = dict(jpegs), {}
    for heartbeat_seq in range(1, 3000):
        while message := scheduler.pop_message([outbox], heartbeat_seq, heartbeat_seq):
            if rng.random() < loss_probability:
                continue
            header, data = decode_chunk(message.payload)
            ack, result = RecordAck(flight_id="f"), assembler.add_chunk("heron", header, data)
            if isinstance(result, int):
                ack.partial[header.seq] = result
            else:
                ack.stored.append(header.seq)
                received[header.seq] = result.partition(b"\n")[2]
            if rng.random() >= loss_probability:
                scheduler.handle_ack(ack, heartbeat_seq)
                outbox.remove_records(ack.stored)
        scheduler.rewind_lost_transfers(heartbeat_seq + 1)
        assembler = ChunkAssembler() if rng.random() < loss_probability / 10 else assembler
    assert outbox.is_delivered and received == jpegs


def test_find_is_sent_when_images_fill_the_send_window():
    outbox, scheduler = Outbox(Path("f")), TransferScheduler()
    outbox.add_record(ImageRecord(seq=1, name="check-1.jpg", sha256="", size_bytes=0))
    outbox.jpegs[1] = bytes(100_000)
    assert len(list(iter(lambda: scheduler.pop_message([outbox], 1, 0.0), None))) == 2
    outbox.add_record(Find(seq=2, find=1, name="person", score=0.9, frame=1, xyxy=(0, 0, 1, 1)))
    assert scheduler.pop_find_message([outbox], 1, 0.0).kind == "record"


@pytest.mark.parametrize(("crop_count", "is_spot_check_sent"), [(5, False), (500, True)])
def test_spot_check_shares_priority_with_crops_only_above_the_crop_limit(crop_count, is_spot_check_sent):
    outbox, scheduler, sent_seqs = Outbox(Path("f")), TransferScheduler(), []
    for seq, name in enumerate(["check-1.jpg", *["find-1.jpg"] * crop_count], 1):
        outbox.add_record(ImageRecord(seq=seq, name=name, sha256="", size_bytes=0))
        outbox.jpegs[seq] = bytes(100)
    for _ in range(5):
        sent_seqs.append(decode_chunk(scheduler.pop_message([outbox], 1, 0.0).payload)[0].seq)
    assert (1 in sent_seqs) == is_spot_check_sent


def test_assembler_evicts_oldest_partial_payload_above_the_buffer_limit(monkeypatch):
    monkeypatch.setattr(transfer, "MAX_BUFFERED_BYTES", 25)
    assembler, payload = ChunkAssembler(), bytes(30)
    for seq in (1, 2, 3):
        assembler.add_chunk("heron", *decode_chunk(encode_chunk("f", seq, payload, 0, 10)))
    assert [
        assembler.add_chunk("heron", *decode_chunk(encode_chunk("f", seq, payload, 10, 1))) for seq in (1, 3)
    ] == [0, 11]


@pytest.mark.parametrize(("offset", "size_bytes"), [(0, 1 << 40), (5, 6), (-1, 6)])
def test_chunk_outside_its_payload_or_above_the_size_limit_is_rejected(offset, size_bytes):
    with pytest.raises(InvalidMessageError):
        decode_chunk(b'{"flight_id":"f","seq":1,"offset":%d,"size_bytes":%d}\nabc' % (offset, size_bytes))
