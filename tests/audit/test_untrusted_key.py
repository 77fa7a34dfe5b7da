"""A log that was re-signed with an unknown key neither passes nor yields a verdict, in any command."""

import json

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from skytally import api
from skytally.audit.runner import audit_fleet, audit_with_report
from skytally.audit.settings import AuditSettings
from skytally.cli.main import cli
from skytally.common.errors import CheckFailedError
from skytally.flightlog import keys
from support.flights import CALIBRATION, PERSON_CALIBRATION, make_flight, make_ground_truth
from support.tampering import re_sign_log

OTHER_KEY = keys.SigningKey.from_private_bytes(bytes(32))
OTHER_PUBLIC_KEY = keys.get_public_key_hex(OTHER_KEY)
FRAME_COUNT = 300


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """A re-signed flight with the verdict `ok`, on a machine that did not fly it."""
    calibration = replace(CALIBRATION, classes={"person": replace(PERSON_CALIBRATION, required_recall=0.5)})
    directory = make_flight(tmp_path / "logs", frame_count=FRAME_COUNT, calibration=calibration)
    re_sign_log(directory, OTHER_KEY)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "auditor"))
    return directory


def test_audit_fails_without_verdict_until_key_is_trusted(directory):
    audit, html = audit_with_report(directory, AuditSettings(), None)
    assert (audit.integrity, audit.passed, audit.key_trusted) == ("sealed", False, False)
    assert (audit.verdict, audit.as_flown.verdict) == ("unknown", "unknown")
    assert "Detector: unknown" in html
    assert CliRunner().invoke(cli, ["audit", str(directory)]).exit_code == 1
    result = CliRunner().invoke(cli, ["audit", str(directory), "--trust", OTHER_PUBLIC_KEY, "--json"])
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (0, "ok")


def test_fleet_excludes_metrics_of_untrusted_log(directory, tmp_path):
    fleet = audit_fleet([directory], AuditSettings(), report_path=tmp_path / "fleet.html")
    (group,) = fleet.by_drone
    assert (fleet.passed, group.passed, group.unknown, group.median_recall) == (False, 0, 1, None)
    assert "0 of 1 logs" in (tmp_path / "fleet.html").read_text()


def test_export_fails_without_verdict_until_key_is_trusted(directory, tmp_path):
    arguments = ["export", str(directory), "--out", str(tmp_path / "out"), "--format"]
    result = CliRunner().invoke(cli, [*arguments, "csv", "--table", "flights"])
    assert isinstance(result.exception, CheckFailedError) and "untrusted key" in str(result.exception)
    assert ",unknown,sealed," in (tmp_path / "out").read_text()
    CliRunner().invoke(cli, [*arguments, "gpx"])
    assert "UNTRUSTED LOG: person 1" in (tmp_path / "out").read_text()
    result = CliRunner().invoke(cli, [*arguments, "csv", "--table", "flights", "--trust", OTHER_PUBLIC_KEY])
    assert (result.exit_code, ",ok,sealed," in (tmp_path / "out").read_text()) == (0, True)


def test_evaluate_has_no_verdict_until_key_is_trusted(directory, tmp_path):
    labels_path = tmp_path / "gt.txt"
    labels_path.write_text(
        "".join(
            f"{number},{index},{box.xyxy[0] + 1},{box.xyxy[1] + 1},20,40,1,-1,-1,-1\n"
            for number in range(1, FRAME_COUNT + 1)
            for index, box in enumerate(make_ground_truth(number), 1)
        )
    )
    evaluation = api.evaluate(labels_path, directory)
    assert (evaluation.verdict, "not trusted" in evaluation.reason) == ("unknown", True)
    assert api.evaluate(labels_path, directory, trust=OTHER_PUBLIC_KEY).verdict == "ok"
