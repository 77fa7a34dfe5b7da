import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from skytally.audit.fleet import aggregate_audits
from skytally.audit.runner import audit_flight
from skytally.audit.settings import AuditSettings
from skytally.common.errors import InputError
from skytally.flightlog import keys, segment_writer
from skytally.flightlog.batch import pack_batch
from skytally.flightlog.directory import HEADER_BACKUP_FILE, list_log_files, list_segments
from skytally.flightlog.reader import read_records
from skytally.schema.messages import StationEvidence
from support.flights import FlightBuilder, make_flight, make_jpeg
from support.tampering import copy_flight, edit_batch, re_sign_log, read_batches, rewrite_log

KEY, OTHER_KEY = keys.SigningKey.generate(), keys.SigningKey.generate()
TRUSTED_SETTINGS = AuditSettings(trusted_keys=frozenset({keys.get_public_key_hex(KEY)}))
NOTE_RECORD = b'{"type":"event","seq":9000,"kind":"note"}'


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segment_writer, "SEGMENT_BYTES", 2000)
        builder = FlightBuilder.create(tmp_path_factory.mktemp("original"), key=KEY)
        for _ in range(8):
            builder.add_frames(10, spot_check_interval=10).flush_log()
        return builder.seal_log()


@pytest.fixture
def directory(original_directory, tmp_path):
    return copy_flight(original_directory, tmp_path)


@pytest.fixture(scope="module")
def evidence(original_directory):
    """Return every checkpoint except the seal's, which is written after the link closes."""
    return StationEvidence(
        heads=[batch.build_checkpoint("flight-1") for batch in read_batches(original_directory)[:-1]]
    )


def find_batch_with_frames(log_batches):
    """Return the index of a batch, after the first three, that has several frame records."""
    return next(
        index
        for index, batch in enumerate(log_batches)
        if index > 2 and batch.decompress_body().count(b'"frame"') > 3
    )


def assert_finding(audit, integrity, expected_text):
    assert (audit.integrity, audit.passed) == (integrity, False)
    assert any(expected_text in str(finding) for finding in audit.findings), audit.findings


def test_unmodified_log_is_sealed_trusted_and_matches_checkpoints(directory, evidence):
    before = {path: path.read_bytes() for path in directory.rglob("*.*")}
    (directory / "pictures" / ".DS_Store").touch()
    audit = audit_flight(directory, TRUSTED_SETTINGS, evidence)
    assert (audit.integrity, audit.passed, audit.findings, audit.key_trusted) == ("sealed", True, [], True)
    assert audit.witnessed_heads == len(evidence.heads)
    assert (audit.figures_agree, audit.recomputed_summaries, audit.published_summaries) == (True, 9, 9)
    assert all(path.read_bytes() == data for path, data in before.items())


@pytest.mark.parametrize(
    "edit_lines",
    [
        pytest.param(lambda lines: [line.replace(b"0.9", b"0.1") for line in lines], id="changed"),
        pytest.param(lambda lines: lines[1:], id="removed"),
        pytest.param(lambda lines: lines[::-1], id="reordered"),
        pytest.param(lambda lines: [*lines, NOTE_RECORD], id="inserted"),
    ],
)
def test_tampered_record_is_reported_with_file_offset(directory, edit_lines):
    log_batches = read_batches(directory)
    index = find_batch_with_frames(log_batches)
    rewrite_log(
        directory,
        [
            *log_batches[:index],
            edit_batch(log_batches[index], edit_lines, OTHER_KEY),
            *log_batches[index + 1 :],
        ],
    )
    audit = audit_flight(directory)
    offset = sum(len(batch.data) for batch in log_batches[:index])
    assert [(finding.kind, finding.place) for finding in audit.findings] == [
        ("altered", f"000001.log, byte {offset}")
    ]
    assert (
        f"records {log_batches[index].first_seq} to {log_batches[index].last_seq}: changed after"
        in audit.findings[0].text
    )
    assert (audit.verdict, audit.passed) == ("unknown", False)


@pytest.mark.parametrize(
    ("rearrange", "expected_text"),
    [
        pytest.param(lambda original: original[:3] + original[4:], "the chain breaks", id="removed"),
        pytest.param(lambda original: original[1:], "the chain breaks", id="first removed"),
        pytest.param(
            lambda original: [*original[:3], original[4], original[3], *original[5:]],
            "out of order",
            id="reordered",
        ),
        pytest.param(lambda original: original[:4] + original[3:], "out of order", id="repeated"),
        pytest.param(lambda original: [*original, original[3]], "after the seal", id="repeated at the end"),
        pytest.param(lambda original: [*original, NOTE_RECORD], "after the seal", id="a line appended"),
    ],
)
def test_rearranged_batches_are_altered(directory, rearrange, expected_text):
    rewrite_log(directory, rearrange(read_batches(directory)))
    assert_finding(audit_flight(directory), "altered", expected_text)


def test_batch_after_seal_is_altered_even_with_drone_key(directory):
    log_batches = read_batches(directory)
    rewrite_log(
        directory,
        [
            *log_batches,
            pack_batch(
                [NOTE_RECORD], range(9000, 9001), log_batches[-1].chain_hash, "flight-1", KEY, seal=True
            ),
        ],
    )
    assert_finding(audit_flight(directory), "altered", "added after the seal")


def test_truncated_log_sealed_with_another_key_is_altered(directory):
    *log_batches, seal = read_batches(directory)
    seqs = range(seal.first_seq, seal.last_seq + 1)
    rewrite_log(
        directory,
        [
            *log_batches,
            pack_batch(
                seal.decompress_body().splitlines(), seqs, seal.previous_hash, "flight-1", OTHER_KEY, True
            ),
        ],
    )
    assert_finding(audit_flight(directory), "altered", "signed with another key")


def test_batch_from_another_flight_is_altered(directory, tmp_path):
    log_batches, other_batches = (
        read_batches(directory),
        read_batches(make_flight(tmp_path, "flight-2", key=KEY)),
    )
    rewrite_log(directory, [log_batches[0], *other_batches[1:]])
    assert_finding(audit_flight(directory), "altered", "changed after signing")


@pytest.mark.parametrize(
    "modify_file", [lambda path: path.write_bytes(make_jpeg(11)), lambda path: path.unlink()]
)
def test_replaced_or_removed_image_is_reported(directory, modify_file):
    modify_file(directory / "pictures" / "check-20.jpg")
    assert_finding(audit_flight(directory), "altered", "pictures/check-20.jpg")


@pytest.mark.parametrize("segment_index", [0, 1])
def test_removed_segment_is_altered(directory, segment_index):
    list_segments(directory)[segment_index].unlink()
    assert_finding(audit_flight(directory), "altered", "missing or replaced: records")


def test_truncation_is_altered_only_with_station_checkpoints(directory, evidence):
    for path in list_segments(directory)[2:]:
        path.unlink()
    assert_finding(audit_flight(directory), "unsealed", "with no seal")
    assert_finding(audit_flight(directory, evidence=evidence), "altered", "the station has a checkpoint")


def test_re_signed_log_is_altered_on_recording_machine(directory):
    assert audit_flight(directory).key_trusted
    re_sign_log(directory, OTHER_KEY)
    assert_finding(audit_flight(directory), "altered", "this machine recorded the flight with another key")


def test_flight_with_same_id_passes_with_trusted_key_or_checkpoint(directory):
    re_sign_log(directory, OTHER_KEY)
    assert audit_flight(
        directory, AuditSettings(trusted_keys=frozenset({keys.get_public_key_hex(OTHER_KEY)}))
    ).passed
    assert audit_flight(
        directory, evidence=StationEvidence(heads=[read_batches(directory)[2].build_checkpoint("flight-1")])
    ).passed


def test_re_signed_log_on_another_machine_needs_trusted_key_or_checkpoint(
    directory, evidence, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    re_sign_log(directory, OTHER_KEY)
    assert_finding(audit_flight(directory, TRUSTED_SETTINGS), "altered", "not trusted")
    assert_finding(audit_flight(directory, evidence=evidence), "altered", "has a different key")
    default_audit = audit_flight(directory)
    assert not default_audit.key_trusted
    assert "nothing here shows that it was the drone" in default_audit.statement[0]
    assert "--trust" in default_audit.statement[1]


def test_bytes_before_first_batch_are_damage_not_torn_write(directory):
    (directory / "000000.log").write_bytes(b"hello")
    assert_finding(audit_flight(directory), "damaged", "000000.log, byte 0: 5 stray bytes")


def test_unsigned_image_and_renamed_directory_are_noted(directory):
    (directory / "pictures" / "check-7.jpg").write_bytes(make_jpeg(7))
    directory_note, image_note = audit_flight(directory.rename(directory.with_name("noon"))).notes
    assert "named 'noon', but it contains flight 'flight-1'" in directory_note
    assert "No signed record describes pictures/check-7.jpg:" in image_note


def test_unreadable_first_segment_does_not_lose_later_segments(directory):
    os.truncate(list_segments(directory)[0], 33 << 20)
    audit = audit_flight(directory)
    assert (audit.integrity, audit.frames > 0) == ("damaged", True)


def test_forgery_with_drone_key_fails_checkpoints_and_summary_check(directory, evidence):
    re_sign_log(directory, KEY, lambda line: line.replace(b"[0,0.3,", b"[0,0.8,"))
    assert_finding(audit_flight(directory, TRUSTED_SETTINGS, evidence), "altered", "has a different hash")
    default_audit = audit_flight(directory, TRUSTED_SETTINGS)
    assert (default_audit.passed, default_audit.figures_agree) == (False, False)
    assert "detections was published as" in default_audit.disagreement


def test_another_estimator_version_may_change_estimates_but_not_counts(directory):
    re_sign_log(directory, KEY, lambda line: re.sub(rb'"low":0\.\d+', b'"low":0.001', line))
    assert ".low was published as 0.001" in audit_flight(directory).disagreement
    re_sign_log(directory, KEY, lambda line: line.replace(b'"version":"', b'"version":"old-'))
    assert ".low was published as 0.001" in audit_flight(directory).disagreement
    re_sign_log(directory, KEY, lambda line: re.sub(rb',"estimator_version":\d+', b"", line))
    audit = audit_flight(directory)
    assert (audit.passed, audit.figures_agree, audit.estimates_agree) == (True, True, False)
    assert (
        "Their counts agree. Their ratios, confidence intervals and verdicts could not" in audit.statement[-1]
    )
    assert "only the counts could be checked: 1." in aggregate_audits([audit]).warning_messages[0]
    re_sign_log(directory, KEY, lambda line: line.replace(b'"fn":1', b'"fn":0'))
    assert ".fn was published as 0" in audit_flight(directory).disagreement


def test_checkpoint_with_invalid_signature_is_ignored(directory, evidence):
    audit = audit_flight(
        directory, evidence=StationEvidence(heads=[replace(evidence.heads[2], digest="0" * 64)])
    )
    assert (audit.passed, audit.witnessed_heads) == (True, 0)


def test_corrupt_batch_is_damaged_and_loses_only_its_records(directory, evidence):
    log_batches, before = read_batches(directory), list(read_records(directory))
    index = find_batch_with_frames(log_batches)
    corrupt_data = log_batches[index].data[:120] + bytes(100) + log_batches[index].data[220:]
    rewrite_log(directory, [*log_batches[:index], corrupt_data, *log_batches[index + 1 :]])
    audit = audit_flight(directory, TRUSTED_SETTINGS, evidence)
    assert_finding(
        audit, "damaged", f"lost: records {log_batches[index].first_seq} to {log_batches[index].last_seq}"
    )
    assert list(read_records(directory)) == [
        record for record in before if record not in log_batches[index].decode_records()
    ]
    assert audit.frames == 80 - log_batches[index].decompress_body().count(b'"type":"frame"')
    assert audit.disagreement == ""


def test_header_backup_replaces_lost_first_batch(directory):
    log_batches = read_batches(directory)
    rewrite_log(directory, [bytes(len(log_batches[0].data)), *log_batches[1:]])
    audit = audit_flight(directory)
    assert (audit.integrity, audit.frames, audit.figures_agree) == ("damaged", 80, True)
    (directory / HEADER_BACKUP_FILE).write_bytes(b"gone too")
    with pytest.raises(InputError, match="and so is its backup"):
        audit_flight(directory)


def test_out_of_range_class_index_raises_input_error(directory):
    re_sign_log(directory, OTHER_KEY, lambda line: line.replace(b"[0,0.9,", b"[7,0.9,"))
    with pytest.raises(InputError, match="inconsistent records"):
        audit_flight(directory)


@given(st.data())
def test_any_byte_change_in_any_file_fails_verification(original_directory, data):
    path = original_directory / data.draw(st.sampled_from(list_log_files(original_directory)))
    original_data = path.read_bytes()
    fraction, xor_mask = data.draw(st.integers(0, 9999)) / 10000, data.draw(st.integers(1, 255))
    offset = int(fraction * len(original_data))
    mutations = (
        original_data[:offset],
        original_data[:offset] + original_data[offset + 1 :],
        original_data[:offset] + bytes([original_data[offset] ^ xor_mask]) + original_data[offset + 1 :],
    )
    try:
        path.write_bytes(data.draw(st.sampled_from(mutations)))
        assert audit_flight(original_directory).integrity != "sealed"
    finally:
        path.write_bytes(original_data)
