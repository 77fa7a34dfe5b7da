"""Golden flights of log format 1. They are never regenerated: every later version must verify them.

Except for `reference`, their headers have no `estimator_version`, so only their counts are compared.
"""

import re
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from skytally.audit.runner import audit_flight
from skytally.audit.settings import AuditSettings, read_trusted_keys
from skytally.flightlog.reader import read_records
from skytally.schema.messages import StationEvidence
from skytally.schema.pose import CameraModel, GeoPosition, Pose
from skytally.schema.records import AnyRecord, EventKind, LabelBox, Record
from support.external_services import ROOT

GOLDEN_DIRECTORY = Path(__file__).parent / "golden" / "format-1"
SPECIFICATION = (ROOT / "docs" / "log-format.md").read_text(encoding="utf-8")
SETTINGS = AuditSettings(trusted_keys=read_trusted_keys([str(GOLDEN_DIRECTORY / "drone.key.pub")]))


@pytest.mark.parametrize(
    ("name", "integrity", "restart_count", "frame_count", "counts"),
    [
        ("sealed", "sealed", 0, 20, (7, 1, 1)),
        ("cut-short", "unsealed", 0, 10, (4, 0, 0)),
        ("resumed", "sealed", 1, 20, (7, 0, 1)),
    ],
)
def test_golden_flight_verifies_with_expected_counts(
    tmp_path, name, integrity, restart_count, frame_count, counts
):
    evidence = msgspec.json.decode(
        (GOLDEN_DIRECTORY / f"{name}.witnessed.json").read_bytes(), type=StationEvidence
    )
    audit = audit_flight(GOLDEN_DIRECTORY / name, SETTINGS, evidence, report_path=tmp_path / "report.html")
    assert (audit.integrity, audit.restarts, audit.frames) == (integrity, restart_count, frame_count)
    assert (audit.key_trusted, audit.witnessed_heads) == (True, len(evidence.heads))
    assert (audit.figures_agree, audit.passed) == (True, integrity == "sealed")
    for summary in (audit, audit.as_flown):
        assert (summary.overall.tp, summary.overall.fp, summary.overall.fn) == counts


def test_golden_flights_contain_every_record_type():
    record_types = {
        type(record)
        for name in ("sealed", "resumed", "reference")
        for record in read_records(GOLDEN_DIRECTORY / name)
    }
    assert record_types == set(get_args(AnyRecord))


def test_reader_in_specification_decodes_golden_flight():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", SPECIFICATION, re.DOTALL)[1], namespace)
    (key,) = SETTINGS.trusted_keys
    decoded_records = list(
        namespace["read_records"](GOLDEN_DIRECTORY / "sealed", "sealed", bytes.fromhex(key))
    )
    assert msgspec.convert(decoded_records, list[AnyRecord]) == list(
        read_records(GOLDEN_DIRECTORY / "sealed")
    )


def test_specification_lists_every_field():
    for record_class in get_args(AnyRecord):
        row = re.search(
            rf"^\| `{record_class.__struct_config__.tag}` \|(.*?)\|", SPECIFICATION, re.MULTILINE
        )[1]
        specific_fields = set(record_class.__struct_fields__) - set(Record.__struct_fields__)
        assert set(re.findall(r"`(\w+)`", row)) == specific_fields
    nested_fields = [
        name for struct in (Pose, GeoPosition, CameraModel, LabelBox) for name in struct.__struct_fields__
    ]
    for identifier in (*get_args(EventKind), *nested_fields):
        assert re.search(f'[`"]{identifier}[`"]', SPECIFICATION), identifier
