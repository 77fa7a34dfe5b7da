"""A record type from a later version is verified, skipped and counted. It is not corruption."""

import logging

import msgspec
import pytest

from skytally.audit.runner import audit_flight
from skytally.flightlog.batch import INITIAL_CHAIN_HASH, Batch, UnknownRecord, find_batches, pack_batch
from skytally.flightlog.keys import has_valid_signature
from skytally.flightlog.reader import find_frame, list_resumable_flights, read_log_tail, read_records
from skytally.schema.records import ESTIMATOR_VERSION, LEG_SPAN, EndRecord, Event, Record, ResumeRecord
from support.flights import SIGNING_KEY, FlightBuilder
from support.tampering import edit_batch, read_batches


class FutureRecord(Record, kw_only=True, tag="from_a_later_version"):
    payload: list[int]


def encode_event(seq):
    return msgspec.json.encode(Event(seq=seq, kind="note"))


def encode_future_record(seq):
    return msgspec.json.encode(FutureRecord(seq=seq, t_s=1.5, utc_s=2.5, payload=[1]))


def build_batch(lines) -> Batch:
    """Pack `lines` as the records from seq 11."""
    return pack_batch(lines, range(11, 11 + len(lines)), INITIAL_CHAIN_HASH, "f", SIGNING_KEY, seal=False)


def test_unknown_records_are_skipped_and_counted_as_valid():
    batch = build_batch([encode_future_record(11), encode_event(12), encode_future_record(13)])
    body = batch.decode_body()
    assert [record.seq for record in body.known_records] == [12]
    assert body.unknown_records == [UnknownRecord("from_a_later_version", seq, 1.5, 2.5) for seq in (11, 13)]
    assert body.valid_count == batch.record_count


@pytest.mark.parametrize(
    "line",
    [
        *(encode_future_record(seq) for seq in (10, 11, 13, 14)),
        b'{"type":"from_a_later_version"}',
        b'{"type":"from_a_later_version","seq":"12"}',
        b'{"type":"from_a_later_version","seq":12',
        b'{"type":"frame","seq":12}',
        b'{"type":7,"seq":12}',
        b'{"seq":12}',
    ],
)
def test_wrong_seq_or_malformed_line_is_corrupt_not_unknown(line):
    body = build_batch([encode_event(11), line, encode_event(13)]).decode_body()
    assert (body.unknown_records, body.valid_count) == ([], 2)


def test_signature_covers_unknown_record():
    batch = build_batch([encode_future_record(11)])
    assert has_valid_signature(batch.build_checkpoint("f"))
    data = edit_batch(batch, lambda lines: [lines[0].replace(b"[1]", b"[2]")], SIGNING_KEY)
    ((_, edited_batch),) = find_batches(data)
    assert not has_valid_signature(edited_batch.build_checkpoint("f"))


def test_reader_continues_after_unknown_record_and_logs_the_count(tmp_path, caplog):
    builder = FlightBuilder.create(tmp_path).add_frames(3)
    builder.log.append_record(future_record := FutureRecord(payload=[1]))
    directory = builder.add_frames(3).seal_log()
    caplog.set_level(logging.INFO, "skytally.flightlog.reader")
    caplog.clear()
    records = list(read_records(directory))
    expected_seqs = [seq for seq in range(1, records[-1].seq + 1) if seq != future_record.seq]
    assert ([record.seq for record in records], type(records[-1])) == (expected_seqs, EndRecord)
    assert caplog.messages == [f"{directory}: skipped 1 records of unknown types"]
    assert find_frame(directory, 4).frame == 4


@pytest.mark.parametrize("has_own_batch", [True, False])
def test_flight_that_ends_with_unknown_record_is_resumed_after_it(tmp_path, has_own_batch):
    builder = FlightBuilder.create(tmp_path).add_frames(3)
    if has_own_batch:
        builder.flush_log()
    builder.log.started_s -= 100
    builder.log.append_record(future_record := FutureRecord(payload=[1]))
    builder.log.close()
    directory = builder.log.directory
    tail = read_log_tail(directory)
    assert (tail.t_s, tail.utc_s, tail.is_final) == (future_record.t_s, future_record.utc_s, False)
    assert list_resumable_flights(tmp_path) == [directory]

    FlightBuilder.resume(directory).add_frames(3).seal_log()
    (resume,) = (record for record in read_records(directory) if isinstance(record, ResumeRecord))
    assert (resume.seq, resume.t_s >= future_record.t_s) == (LEG_SPAN + 1, True)
    first_of_leg = next(batch for batch in read_batches(directory) if batch.first_seq == resume.seq)
    assert first_of_leg.previous_hash == tail.batch.chain_hash


@pytest.mark.parametrize(
    ("estimator_version", "compared_count"), [(ESTIMATOR_VERSION, 3), (ESTIMATOR_VERSION + 1, 0)]
)
def test_audit_verifies_skips_and_counts_unknown_records(tmp_path, estimator_version, compared_count):
    builder = FlightBuilder.create(tmp_path, estimator_version=estimator_version)
    builder.log.append_record(FutureRecord(payload=[1]))
    audit = audit_flight(builder.add_frames(20).seal_log())
    assert (audit.integrity, audit.passed, audit.frames, audit.unknown_records) == ("sealed", True, 20, 1)
    assert audit.recomputed_summaries == compared_count
    assert audit.notes == ["Records of unknown types, verified and skipped: 1."]
