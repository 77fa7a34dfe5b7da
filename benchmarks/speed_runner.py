"""Run Skytally and the peers as processes for speed.py, and measure their time and memory."""

import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import speed_setup as setup

from skytally.common import clock
from skytally.flightlog.reader import read_records
from skytally.schema.records import Frame
from support.external_services import SKYTALLY_COMMAND

CLASSES = ["person", "boat"]
CLASS_OPTIONS = ["--classes", ",".join(CLASSES), "--map", "swimmer=person"]
THRESHOLD = 0.25


@dataclass
class RunResult:
    result: dict
    peak_mb: float
    total_s: float
    first_result_s: float = 0.0
    frames_per_s: float = 0.0
    frames: list | None = None


def measure_process(command, stop_after_s=None):
    """Run `command`, with SIGTERM after `stop_after_s`. Return its `RunResult` and monotonic start time.

    Peak memory is read from /proc, because the value from `wait` starts at the parent's size.
    """
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        start_s, peak_kb = time.monotonic(), 0
        process = subprocess.Popen(
            list(map(str, command)), stdout=stdout, stderr=stderr, env=setup.ENVIRONMENT
        )
        while process.poll() is None:
            if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak_kb = int(peak[1])
            if stop_after_s and time.monotonic() - start_s > stop_after_s:
                process.send_signal(signal.SIGTERM)
                stop_after_s = None
            time.sleep(0.05)
        stdout.seek(0), stderr.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{stderr.read().decode()}")
        return RunResult(
            json.loads(stdout.readlines()[-1]), peak_kb / 1024, time.monotonic() - start_s
        ), start_s


def run_peer(*arguments):
    run, start_s = measure_process(setup.build_peer_command(*arguments))
    timestamps_s = run.result["timestamps_s"]
    run.first_result_s, run.frames_per_s = (
        timestamps_s[0] - start_s,
        (len(timestamps_s) - 1) / (timestamps_s[-1] - timestamps_s[0]),
    )
    return run


class SkytallyRunner:
    """Runs and measures Skytally commands with a common broker, log directory and key."""

    def __init__(self, temp_directory, broker):
        self.temp_directory = temp_directory
        self._common_options = [
            "--broker",
            broker.url,
            "--log-dir",
            temp_directory / "flights",
            "--key",
            temp_directory / "key",
        ]

    def run(self, model, source, *extra_options, launcher=SKYTALLY_COMMAND, stop_after_s=None):
        start_utc_s = clock.get_utc_s()
        arguments = ["run", "--model", model, "--source", source, "--threshold", THRESHOLD, "--json"]
        run, _ = measure_process([*launcher, *arguments, *self._common_options, *extra_options], stop_after_s)
        records = read_records(Path(run.result["flights"][0]))
        run.frames = [record for record in records if isinstance(record, Frame)]
        run.first_result_s = run.frames[0].utc_s - start_utc_s
        run.frames_per_s = (len(run.frames) - 1) / (run.frames[-1].t_s - run.frames[0].t_s)
        return run

    def run_with_probe(self, *arguments, **options):
        """Run under speed_probe.py. Return the result and the timings, without the first two inferences."""
        timings_path = self.temp_directory / "probe.json"
        launcher = [sys.executable, Path(__file__).with_name("speed_probe.py"), timings_path]
        run = self.run(*arguments, launcher=launcher, **options)
        return run, {
            name: np.array(values[2:]) for name, values in json.loads(timings_path.read_text()).items()
        }

    def optimize_model(self, name, source, *extra_options):
        """Write the optimized model `name`. Return its path and a summary of transforms and accuracy."""
        output_path = self.temp_directory / name
        arguments = [
            "optimize",
            "--model",
            setup.MODEL_PATH,
            "--source",
            source,
            "--out",
            output_path,
            "--threshold",
            THRESHOLD,
            "--json",
        ]
        report = measure_process([*SKYTALLY_COMMAND, *arguments, *CLASS_OPTIONS, *extra_options])[0].result
        before, after = report["trials"][0]["accuracy"], report["kept"]["accuracy"]
        changes = ", ".join(f"{key} {before[key]:.3f} → {after[key]:.3f}" for key in ("ap50", "recall"))
        return (
            output_path,
            f"{', '.join(report['kept']['levers']) or 'nothing'} on {report['kept']['provider']}; {changes}",
        )
