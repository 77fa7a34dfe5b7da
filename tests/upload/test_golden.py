"""Receipts and manifests that version 0.2.0 wrote. Never regenerate them: every version must read them."""

import json
import shutil
from pathlib import Path

import pytest

from skytally.flightlog.directory import MANIFEST_FILE, RECEIPT_FILE, VERIFIED_FILE
from skytally.upload.manifest import Manifest, VerifiedCopy, read_receipt, write_receipt
from skytally.upload.retention import free_disk_space
from skytally.upload.runner import upload_flights

GOLDEN = Path(__file__).parent / "golden" / "format-1"
MORE_THAN_ANY_DISK_BYTES = 1 << 62
RECEIPT_CASES = [
    ("upload-started", False),
    ("same-disk", False),
    ("station", True),
    ("same-disk-and-station", True),
]


@pytest.fixture
def flight_directory(tmp_path):
    return shutil.copytree(GOLDEN / "flight-1", tmp_path / "logs" / "flight-1")


def install_receipt(flight_directory, receipt_name):
    shutil.copy(GOLDEN / "receipts" / f"{receipt_name}.json", flight_directory / RECEIPT_FILE)


def is_deletable_by_version_0_2_0(flight_directory):
    """Apply that version's retention rule to the receipt. It ignores every other field."""
    holders = json.loads((flight_directory / RECEIPT_FILE).read_bytes())["holders"]
    assert all(isinstance(verified_utc_s, float) for verified_utc_s in holders.values())
    return any(not name.endswith(", on the same disk") for name in holders)


@pytest.mark.parametrize(("receipt_name", "expect_deleted"), RECEIPT_CASES)
def test_retention_never_deletes_the_only_copy(flight_directory, receipt_name, expect_deleted):
    install_receipt(flight_directory, receipt_name)
    deleted = free_disk_space(flight_directory.parent, MORE_THAN_ANY_DISK_BYTES)
    assert deleted == ([flight_directory] if expect_deleted else [])
    assert flight_directory.exists() != expect_deleted


@pytest.mark.parametrize("file_name", [MANIFEST_FILE, VERIFIED_FILE])
def test_destination_file_is_byte_identical_to_golden(flight_directory, tmp_path, file_name):
    upload_flights(flight_directory.parent, str(tmp_path / "usb"))
    expected = (GOLDEN / "destination" / file_name).read_bytes()
    assert (tmp_path / "usb" / "flight-1" / file_name).read_bytes() == expected


def test_legacy_same_disk_suffix_is_migrated_on_read(flight_directory):
    install_receipt(flight_directory, "same-disk-and-station")
    receipt = read_receipt(flight_directory)
    assert receipt.manifest == Manifest.decode((GOLDEN / "destination" / MANIFEST_FILE).read_bytes())
    assert receipt.copies == {
        "/dev/shm/skytally-golden/stick": VerifiedCopy(1799412807.411, same_disk=True),
        "http://127.0.0.1:42707": VerifiedCopy(1799412807.491, same_disk=False),
    }


@pytest.mark.parametrize(("receipt_name", "expect_deleted"), RECEIPT_CASES)
def test_rewritten_receipt_has_same_meaning_in_both_versions(flight_directory, receipt_name, expect_deleted):
    install_receipt(flight_directory, receipt_name)
    receipt = read_receipt(flight_directory)
    write_receipt(flight_directory, receipt)
    assert read_receipt(flight_directory) == receipt
    assert is_deletable_by_version_0_2_0(flight_directory) == expect_deleted


def test_new_same_disk_copy_never_allows_deletion_in_either_version(flight_directory, tmp_path):
    install_receipt(flight_directory, "same-disk")
    upload_flights(flight_directory.parent, str(tmp_path / "usb"))
    assert len(json.loads((flight_directory / RECEIPT_FILE).read_bytes())["same_disk_holders"]) == 2
    assert not is_deletable_by_version_0_2_0(flight_directory)
    assert free_disk_space(flight_directory.parent, MORE_THAN_ANY_DISK_BYTES) == []


def test_copy_at_unmounted_mount_point_replaces_earlier_other_disk_entry(flight_directory, tmp_path):
    mount_point = str((tmp_path / "usb").resolve())
    upload_flights(flight_directory.parent, mount_point)
    receipt = read_receipt(flight_directory)
    receipt.copies[mount_point] = VerifiedCopy(1.0, same_disk=False)
    write_receipt(flight_directory, receipt)
    upload_flights(flight_directory.parent, mount_point)
    assert not read_receipt(flight_directory).has_copy_on_other_disk
