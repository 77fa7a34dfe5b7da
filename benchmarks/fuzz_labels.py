"""Fuzz the label readers with randomly mutated files.

Each read must return valid labels or raise `InputError`, within `MAX_CPU_S`. Exits with 1 otherwise.
"""

import argparse
import math
import random
import re
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

from skytally.common.errors import InputError
from skytally.datasets.groups import get_groups
from skytally.datasets.reader import read_labels

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "tests" / "datasets" / "samples"
MAX_CPU_S = 5.0
TOKEN_PATTERN = re.compile(rb'"[^"\n]*"|-?[\d.]+|\w+|[^\w\s]')
EDGE_CASE_VALUES = [
    *b"""0 -1 0.5 1e308 1e999 -1e999 NaN nan inf 99999 99999999999999999999999 null true [] {} [[]] [1] "" "1"
    "nan" "a" "\\u0000" "\\ud800" "../x" "http://[" , ; : < > & " ' # * ! / .. \\ \x00 \xff""".split(),
    b"",
    b"\n",
    "คน".encode(),
    b"x" * 5000,
    b"9" * 5000,
    b"[" * 5000,
]


NUMBER_PATTERN = re.compile(rb"-?\d[\d.]*")
EDGE_CASE_NUMBERS = [
    *b"0 -1 2 0.5 -0.0 1e-320 1e308 -1e308 1e999 99999 1000001 99999999999999999999999".split()
]


def mutate_bytes(data, rng):
    # Most mutations break the syntax. Replacing numbers preserves it, and so exercises value validation.
    if rng.random() < 0.5:
        return NUMBER_PATTERN.sub(
            lambda match: rng.choice(EDGE_CASE_NUMBERS) if rng.random() < 0.1 else match[0], data
        )
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        tokens = list(TOKEN_PATTERN.finditer(data))
        start, end = rng.choice(tokens).span() if tokens else (0, 0)
        span_end = rng.randint(start, len(data))
        other_token = rng.choice(tokens)[0] if tokens else b""
        data = rng.choices(
            [
                data[:start] + rng.choice(EDGE_CASE_VALUES) + data[end:],
                data[:start] + other_token + data[end:],
                data[:start] + data[span_end:],
                data[:span_end] + data[start:],
                data[:start],
                data[:start] + rng.randbytes(1) + data[start + 1 :],
            ],
            [10, 4, 1, 1, 1, 1],
        )[0]
    return data


def read_and_validate(path):
    """Return "read" or "rejected" for the labels at `path`. Raise `AssertionError` for an invalid box."""
    try:
        dataset = read_labels(path)
    except InputError:
        return "rejected"
    for image in dataset.images:
        for box in image.boxes:
            x1, y1, x2, y2 = box.xyxy
            assert all(map(math.isfinite, box.xyxy)) and x1 <= x2 and y1 <= y2, box
            assert box.name in dataset.classes or box.ignore, box
    with suppress(InputError):
        get_groups(dataset, "folder")
    return "read"


def fuzz_sample(sample, case_count, seed):
    """Return the count of each outcome over `case_count` mutations. Print each crash with its input."""
    rng, outcomes = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, sample.name)
        (shutil.copytree if sample.is_dir() else shutil.copy)(sample, path)
        files = sorted(filter(Path.is_file, Path(temp_directory).rglob("*")))
        for _ in range(case_count):
            file = rng.choice(files)
            original = file.read_bytes()
            file.write_bytes(mutate_bytes(original, rng))
            start_s = time.process_time()
            try:
                outcomes[read_and_validate(path)] += 1
            except Exception:
                outcomes["crashed"] += 1
                print(file.name, file.read_bytes()[:600], traceback.format_exc(-2)[:900], file=sys.stderr)
            outcomes["slow"] += time.process_time() - start_s > MAX_CPU_S
            file.write_bytes(original)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    case_count, failure_count = 200 if arguments.quick else 5000, 0
    print(f"| sample | mutated files | read | rejected | crashed | over {MAX_CPU_S:g} s |")
    print("|---" * 6 + "|")
    for sample in sorted(SAMPLE_DIRECTORY.iterdir()):
        outcomes = fuzz_sample(sample, case_count, arguments.seed)
        counts = " | ".join(f"{outcomes[kind]:,}" for kind in ("read", "rejected", "crashed", "slow"))
        print(f"| {sample.name} | {case_count:,} | {counts} |", flush=True)
        failure_count += outcomes["crashed"] + outcomes["slow"]
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
