"""The station's MQTT service and database, without a broker and with explicit timestamps."""

import json
import re
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from skytally.common.errors import InputError
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.ground import auth
from skytally.ground.annotation_service import SpotCheckKey
from skytally.ground.database import DATABASE_FILE, StationDatabase
from skytally.ground.mqtt_service import RESEND_INTERVAL_S
from skytally.ground.state import read_station_evidence
from skytally.link.connection import IncomingMessage
from skytally.link.protocol import encode_message
from skytally.link.transfer import encode_chunk, encode_record_message
from skytally.schema.checkpoint import Checkpoint
from skytally.schema.messages import AnnotationAck, CheckpointMessage, StatusMessage
from skytally.schema.pose import CameraModel, GeoPosition
from skytally.schema.records import Frame, ImageRecord, SpotCheckRequest
from skytally.schema.summary import Estimate, Metrics
from support.flights import make_ground_truth, make_header
from support.station_harness import GOLDEN_DATABASE, SPOT_CHECK, make_find, make_message, open_harness


@pytest.fixture
def harness(tmp_path):
    with open_harness(tmp_path) as harness:
        yield harness


def make_end_with_invalid_recall():
    end = OnlineEvaluator(make_header()).end_flight("landed")
    return replace(end, seq=2, summary=replace(end.summary, overall=Metrics(recall=Estimate(1e308))))


def make_status(beat=1, retained=False, **changes):
    fields = {"drone": "heron", "state": "flying", "run": "a", "beat": beat, "flight_id": "flight-1"}
    return make_message("status", StatusMessage(**fields | changes), retained=retained)


def test_duplicate_and_reordered_finds_merge_into_one_alert_with_latest_score(harness):
    assert harness.process_messages(
        make_find(9, score=0.8), make_status(), make_find(5), make_find(9, score=0.8)
    ) == ["ack", "receipt"]
    assert harness.process_messages(make_find(5)) == ["ack"]
    assert [(alert["number"], alert["score"]) for alert in harness.get_updates()["alerts"]] == [(1, 0.8)]


def test_find_created_by_both_station_and_drone_is_one_alert(harness):
    harness.process_messages(
        *(
            make_message("record", encode_record_message("flight-1", record))
            for record in (replace(make_header(), seq=1), SPOT_CHECK)
        )
    )
    harness.crew.submit_label(SpotCheckKey(1, 1), make_ground_truth(1)[:1], "spotter")
    harness.process_messages()  # The drone is disconnected.
    (alert,) = harness.get_updates()["alerts"]
    harness.reviews.submit_reviews({(1, alert["number"]): "confirmed"}, "spotter")
    harness.process_messages(make_find(9, number=4, score=None, xyxy=make_ground_truth(1)[0].xyxy))
    assert [(alert["logged_as"], alert["answer"]) for alert in harness.get_updates()["alerts"]] == [
        (4, "confirmed")
    ]


def test_full_disk_stops_record_acks_but_not_alerts(tmp_path):
    with open_harness(tmp_path) as harness:
        connection = harness.state.database._connection
        connection.execute("PRAGMA max_page_count = 1")
        assert harness.process_messages(make_find(2, no_place="x" * 20_000), make_status()) == ["receipt"]
        assert (
            len(harness.get_updates()["alerts"]) == 1
            and "disk is full" in harness.state.database.fault_message
        )
        connection.execute("PRAGMA max_page_count = 100000")
        assert harness.process_messages(make_find(2, no_place="x" * 20_000)) == ["ack"]
        assert not harness.state.database.fault_message
    with open_harness(tmp_path) as harness:
        assert len(harness.get_updates()["alerts"]) == 1


def test_annotation_is_resent_until_drone_logs_it(harness):
    harness.process_messages(make_status(), make_find(2))
    harness.reviews.submit_reviews({(1, 1): "confirmed"}, "spotter")
    assert [harness.process_messages(at_s=100 + wait_s) for wait_s in (0, 1, RESEND_INTERVAL_S)] == [
        ["review"],
        [],
        ["review"],
    ]
    assert harness.process_messages(at_s=200) == []  # The drone is disconnected.
    assert harness.process_messages(make_status(2), at_s=200) == ["receipt", "review"]
    ack = AnnotationAck(flight_id="flight-1", logged=list(harness.state.flights[1].delivery.submissions))
    assert harness.process_messages(make_message("taken", ack), make_status(3), at_s=210) == ["receipt"]


def test_retained_duplicate_or_delayed_status_does_not_appear_fresh(harness):
    def get_link_states(at_s):
        return [(drone["link"], drone["age_s"]) for drone in harness.get_updates(at_s)["drones"]]

    assert harness.process_messages(make_status(retained=True)) == [] and get_link_states(100) == [
        ("lost", None)
    ]
    harness.process_messages(make_status(2))
    assert (get_link_states(101), get_link_states(107)) == ([("live", 1)], [("lost", 7)])
    assert harness.process_messages(make_status(2), at_s=120) == [] and get_link_states(120) == [("lost", 20)]
    harness.process_messages(
        make_status(3, as_of=(harness.state.run_id, 102.0)), at_s=130
    )  # Delayed in transit.
    assert get_link_states(130) == [("lost", 28)]
    harness.process_messages(make_status(4), make_status(0, state="lost"), at_s=140)
    assert get_link_states(140) == [("live", 0)]


def test_name_conflict_is_distinguished_from_restart(harness):
    harness.process_messages(make_status(run="a"), make_status(run="b"))
    assert not harness.get_updates()["drones"][0]["has_namesake"]
    harness.process_messages(make_status(2, run="a"))
    assert harness.get_updates()["drones"][0]["has_namesake"]


FORGED_CHECKPOINT = Checkpoint(
    flight_id="flight-1", seq=1, digest="0" * 64, key="1" * 64, signature="2" * 128
)
MISMATCHED_IMAGE = ImageRecord(seq=3, name="check-1.jpg", sha256="0" * 64, size_bytes=1)


@pytest.mark.parametrize(
    ("invalid_message", "expected_reason"),
    [
        (make_message("status", b"\xff\xfe"), "malformed"),
        (make_message("summary", b"[" * 100_000), "Expected"),
        (make_status(version=2), "version 2"),
        (make_status(drone="kite"), "drone must be 'heron'"),
        (make_status(flight_id="../up"), "cannot be used"),
        (make_message("ping", {"run": "a"}, drone=".."), "cannot be used"),
        (make_find(0), "sequence number"),
        (make_find(1 << 70), "sequence number"),
        (make_find(2, number=-1), "find number must be in"),
        (
            make_message(
                "record", encode_record_message("flight-1", replace(make_header(thresholds=[]), seq=1))
            ),
            "threshold",
        ),
        (
            make_message(
                "record", encode_record_message("flight-1", replace(make_header(lens=CameraModel(0)), seq=1))
            ),
            "field of view",
        ),
        (
            make_message("record", encode_record_message("flight-1", make_end_with_invalid_recall())),
            "ratio must be in [0, 1]",
        ),
        (make_find(2, place=GeoPosition(1e308, 8.0, 5.0)), "lat_deg must be in [-90, 90]"),
        (
            make_message("record", encode_record_message("flight-1", replace(SPOT_CHECK, chance=1e-320))),
            "chance",
        ),
        (
            make_message(
                "record",
                encode_record_message("flight-1", replace(SPOT_CHECK, candidates=[(0, 1, 0, 0, 1e308, 1)])),
            ),
            "candidates must be in",
        ),
        (make_message("head", CheckpointMessage(flight_id="flight-1", head=FORGED_CHECKPOINT)), "signature"),
        (
            make_message(
                "chunk",
                encode_chunk("flight-1", 3, encode_record_message("flight-1", MISMATCHED_IMAGE) + b"\nx", 0),
            ),
            "hash",
        ),
        (IncomingMessage("heron", "record", None, False), "larger than"),
    ],
)
def test_invalid_message_is_counted_and_next_message_is_processed(harness, invalid_message, expected_reason):
    harness.process_messages(invalid_message, make_find(7))
    assert harness.state.rejection_count == 1 and expected_reason in harness.state.recent_rejections[0]
    assert len(harness.get_updates()["alerts"]) == 1


def make_record_payload(record_type, seq=5, **fields):
    return encode_message({"flight_id": "flight-1", "record": {"type": record_type, "seq": seq}} | fields)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_record_of_unknown_type_is_reported_as_rejected_and_not_stored(harness, is_chunked):
    payload, published = make_record_payload("future"), []
    harness.service.connection.publish = lambda _topic, body: published.append(json.loads(body))
    kind, body = (
        ("chunk", encode_chunk("flight-1", 5, payload + b"\n", 0)) if is_chunked else ("record", payload)
    )
    harness.process_messages(make_message(kind, body), make_find(7), at_s=time.monotonic())
    assert [(ack["stored"], ack["rejected"]) for ack in published] == [([7], [5])]
    assert [record.seq for record in harness.state.database.read_records(1)] == [7]
    assert list(harness.state.recent_rejections) == ["record from heron: unknown type 'future'"]
    assert harness.service.fault_message == ""


@pytest.mark.parametrize(
    "payload",
    [
        make_record_payload("find"),
        make_record_payload("future", seq=0),
        make_record_payload("future", flight_id="../up"),
        make_record_payload("future", version=2),
    ],
)
def test_undecodable_record_is_not_acknowledged_as_unknown_type(harness, payload):
    assert harness.process_messages(make_message("record", payload), at_s=time.monotonic()) == []
    assert harness.service.fault_message.startswith("Alerts may be missing")


def test_unsupported_protocol_version_is_reported_as_fault(harness):
    harness.process_messages(make_message("record", {"version": 2, "records": []}), at_s=time.monotonic())
    assert (
        harness.service.fault_message.startswith("Alerts may be missing")
        and "heron: version 2" in harness.service.fault_message
    )


def test_format_1_database_is_readable(tmp_path, monkeypatch):
    shutil.copy(GOLDEN_DATABASE, tmp_path / DATABASE_FILE)
    with open_harness(tmp_path) as harness:
        updates = harness.get_updates()
        (drone,), (flight,), (alert,) = updates["drones"], updates["flights"], updates["alerts"]
        assert (drone["name"], drone["link"], len(updates["track"])) == ("heron", "stopped", 2)
        assert (alert["answer"], alert["place"].radius_m) == ("confirmed", 6) and alert["answered_by"]
        assert harness.state.database.read_image(
            1, int(re.search(r"([0-9]+)\?", alert["picture"])[1])
        ).startswith(b"\xff\xd8")
        assert (flight["ended"], flight["checks_waiting"], flight["figures"].labelled_frames) == (True, 1, 1)
        harness.crew.submit_label(
            check := harness.crew.lease_spot_check("spotter"), make_ground_truth(check.frame), "spotter"
        )
        assert harness.get_updates()["flights"][0]["answers_unlogged"] == 2
        flight_header = harness.state.flights[1].header
    evidence = read_station_evidence(tmp_path, flight_header)
    assert (len(evidence.labels), len(evidence.reviews)) == (3, 1) and evidence.heads


def test_inconsistent_end_record_keeps_drone_metrics(harness):
    evaluator = OnlineEvaluator(make_header())
    frame = Frame(frame=1, chance=1.0, at_s=0.0, size=(320, 240), candidates=[])
    evaluator.add_record(frame)
    evaluator.add_record(pick := SpotCheckRequest.from_frame(frame, None))
    end = evaluator.end_flight("landed")
    end.ledger[-1].pop()
    records = (replace(record, seq=seq) for seq, record in enumerate((make_header(), pick, end), 1))
    harness.process_messages(
        *(make_message("record", encode_record_message("flight-1", record)) for record in records)
    )
    harness.crew.submit_label(SpotCheckKey(1, 1), make_ground_truth(1), "spotter")
    (flight,) = harness.get_updates()["flights"]
    assert (flight["figures"].labelled_frames, flight["counts_late_answers"]) == (0, False)


@pytest.mark.parametrize(
    ("sql", "expected_reason"),
    [
        ("PRAGMA user_version = 2", "format 2, where this Skytally reads format 1"),
        ("PRAGMA application_id = 0", "not a Skytally station's database"),
        ("UPDATE records SET body = '{'", "a row is corrupt"),
        ("DROP TABLE answers", "no such table"),
    ],
)
def test_incompatible_or_corrupt_database_error_names_file(tmp_path, sql, expected_reason):
    shutil.copy(GOLDEN_DATABASE, tmp_path / DATABASE_FILE)
    with closing(sqlite3.connect(tmp_path / DATABASE_FILE)) as database:
        database.executescript(sql)
    with pytest.raises(InputError, match=f"{DATABASE_FILE}: {expected_reason}"), open_harness(tmp_path):
        pass


def test_foreign_files_are_rejected_and_not_modified(tmp_path):
    for name in (DATABASE_FILE, auth.CREDENTIALS_FILE):
        (tmp_path / name).write_text("unrelated text." * 20)
    with pytest.raises(InputError, match="not a database"):
        StationDatabase(tmp_path)
    with pytest.raises(InputError, match=r"credentials\.json: .* delete it"):
        auth.load_or_create_credentials(tmp_path, ())
    assert {path.read_text() for path in tmp_path.iterdir()} == {"unrelated text." * 20}
