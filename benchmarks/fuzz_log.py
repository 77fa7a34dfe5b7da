"""Fuzz the log reader, the audit with its report, and the upload receiver.

A case fails if it raises anything other than a `SkytallyError`, if a log with modified bytes audits as
`sealed`, or if an upload stores a file that does not match its manifest.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from skytally.audit.runner import audit_flight, audit_with_report
from skytally.audit.settings import AuditSettings
from skytally.common.errors import SkytallyError
from skytally.flightlog.batch import MARKER
from skytally.flightlog.directory import MANIFEST_FILE, VERIFIED_FILE, list_log_files
from skytally.flightlog.keys import SigningKey
from skytally.flightlog.reader import find_frame, list_resumable_flights, read_records
from skytally.upload.manifest import FileDigest, Manifest
from skytally.upload.receiver import DirectoryStore, UploadReceiver
from support.flights import FlightBuilder
from support.tampering import copy_flight, re_sign_log

EDGE_CASE_VALUES = (0, -1, 1e308, -1e308, 1e-320, 2**63, 10**30, "", "../x", "\0", "<b>", [], {}, None, True)
EDGE_CASE_NAMES = (
    "../x.log",
    "/x.log",
    "pictures/../../x.jpg",
    "000001.log\n",
    MANIFEST_FILE,
    VERIFIED_FILE,
    "000009.log",
)
UNTRUSTED_KEY = SigningKey.generate()


def mutate_bytes(data, rng):
    """Return `data` with a random insertion, replacement or truncation. The result always differs."""
    while True:
        offset, length = rng.randrange(len(data)), rng.choice((1, 2, 8, 100, 4096))
        start = rng.randrange(len(data))
        replacement = rng.choice(
            (b"", rng.randbytes(length), bytes(length), MARKER, data[start : start + length])
        )
        mutated = data[:offset] + replacement + data[offset + rng.choice((0, length, len(data))) :]
        if mutated != data:
            return mutated


def mutate_value(value, rng):
    """Replace `value`, or one nested element in place, with an edge case. Return the result."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(EDGE_CASE_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutate_value(value[key], rng)
    return value


def fuzz_log_bytes(flight_directory, temp_directory, rng):
    """Read and audit a copy of the flight with one mutated file."""
    directory = copy_flight(flight_directory, temp_directory)
    path = directory / rng.choice([*list_log_files(directory), *["000001.log"] * 9])
    path.write_bytes(mutate_bytes(path.read_bytes(), rng))
    list(read_records(directory))
    find_frame(directory, rng.randrange(50))
    list_resumable_flights(temp_directory)
    assert audit_flight(directory).integrity != "sealed"


def fuzz_signed_records(flight_directory, temp_directory, rng):
    """Audit a copy of the flight whose records are mutated and then validly signed."""

    def mutate_line(line):
        probability = 0.3 if b'"type":"flight"' in line else 0.03
        return (
            json.dumps(mutate_value(json.loads(line), rng)).encode() if rng.random() < probability else line
        )

    directory = copy_flight(flight_directory, temp_directory)
    re_sign_log(directory, UNTRUSTED_KEY, mutate_line)
    audit_with_report(directory, AuditSettings(), None)


def fuzz_uploads(flight_directory, temp_directory, rng):
    """Upload the flight with a mutated manifest or files, and check what the receiver stores."""
    files = {name: (flight_directory / name).read_bytes() for name in list_log_files(flight_directory)}
    encoded = Manifest({name: FileDigest.from_bytes(data) for name, data in files.items()}).encode()
    renamed = encoded.replace(b'"flight.spare"', json.dumps(rng.choice(EDGE_CASE_NAMES)).encode())
    mutated = json.dumps(mutate_value(json.loads(encoded), rng)).encode()
    manifest = Manifest.decode(rng.choice((encoded, encoded, mutate_bytes(encoded, rng), renamed, mutated)))
    receiver = UploadReceiver(DirectoryStore(temp_directory / "remote"))
    receiver.offer_manifest("f", manifest)
    try:
        for name, data in files.items():
            invalid_upload = rng.choice(
                ((name, mutate_bytes(data, rng)), (rng.choice(EDGE_CASE_NAMES), data))
            )
            receiver.put_file("f", *(invalid_upload if rng.random() < 0.1 else (name, data)))
    finally:
        stored = {
            path.relative_to(temp_directory / "remote" / "f").as_posix(): path
            for path in temp_directory.rglob("*")
            if path.is_file()
        }
        assert stored.pop(MANIFEST_FILE).read_bytes() == manifest.encode()
        assert all(
            manifest.files[name] == FileDigest.from_bytes(path.read_bytes()) for name, path in stored.items()
        )
        assert receiver.verify_flight("f").verified == (stored.keys() == manifest.files.keys())


def run_fuzz_target(target, flight_directory, temp_directory, duration_s):
    """Run `target` with consecutive seeds for `duration_s`. Print its row and return the failure count."""
    counts, max_cpu_s, deadline_s = Counter(), 0.0, time.monotonic() + duration_s
    while time.monotonic() < deadline_s:
        seed, start_s = counts.total(), time.process_time()
        try:
            target(flight_directory, temp_directory, random.Random(seed))
            counts["read"] += 1
        except SkytallyError:
            counts["rejected"] += 1
        except Exception:
            counts["failed"] += 1
            print(f"{target.__name__}, seed {seed}: {traceback.format_exc(-2)}", file=sys.stderr)
        max_cpu_s = max(max_cpu_s, time.process_time() - start_s)
        shutil.rmtree(temp_directory, ignore_errors=True)
    cells = (counts.total(), counts["read"], counts["rejected"], counts["failed"], f"{max_cpu_s:.2f}")
    label = target.__name__.removeprefix("fuzz_").replace("_", " ")
    print(f"| {label} | {' | '.join(map(str, cells))} |", flush=True)
    return counts["failed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seconds", type=float, default=55, help="duration of each target")
    arguments = parser.parse_args()
    os.fsync = lambda _descriptor: None
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy overflows on coordinates of 1e308
    print("| target | cases | read | rejected | failed | slowest case, CPU s |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temp_directory:
        builder = FlightBuilder.create(Path(temp_directory))
        for _ in range(3):
            builder.add_frames(10, spot_check_interval=6).flush_log()
        flight_directory, duration_s = builder.seal_log(), 2 if arguments.quick else arguments.seconds
        failure_counts = [
            run_fuzz_target(target, flight_directory, Path(temp_directory, "case"), duration_s)
            for target in (fuzz_log_bytes, fuzz_signed_records, fuzz_uploads)
        ]
    sys.exit(any(failure_counts))


if __name__ == "__main__":
    main()
