"""Run `skytally` with decoding and inference instrumented: speed_probe.py OUTPUT.json ARGUMENTS...

For each inference, it records the duration and the process's cumulative CPU time outside decoding and
inference.
"""

import json
import sys
import time
from array import array
from pathlib import Path

from skytally.camera.video import VideoFileSource
from skytally.cli.main import main
from skytally.detector.session import ModelSession

excluded_cpu_s = [0.0]
overhead_cpu_s, inference_s = array("d"), array("d")
original_iterate, original_run = VideoFileSource.read_frames, ModelSession.run


def call_excluding_cpu(function, *arguments):
    """Call `function`, and add its CPU time to `excluded_cpu_s`."""
    start_s = time.thread_time()
    result = function(*arguments)
    cpu_s = time.thread_time() - start_s
    excluded_cpu_s[0] += cpu_s
    return result


def iterate_timed_frames(source, numbers):
    frames = original_iterate(source, numbers)
    while frame := call_excluding_cpu(next, frames, None):
        yield frame
        del frame  # the next read can then reuse its buffer


def run_timed_inference(*arguments):
    start_s = time.perf_counter()
    outputs = call_excluding_cpu(original_run, *arguments)
    inference_s.append(time.perf_counter() - start_s)
    overhead_cpu_s.append(time.process_time() - excluded_cpu_s[0])
    return outputs


VideoFileSource.read_frames, ModelSession.run = iterate_timed_frames, run_timed_inference
output_path = Path(sys.argv.pop(1))
try:
    main()
finally:
    output_path.write_text(
        json.dumps({"overhead_cpu_s": list(overhead_cpu_s), "inference_s": list(inference_s)})
    )
