"""Run the named benchmarks, or all of them, sequentially. Timings are valid only on an idle machine."""

import argparse
import subprocess
import sys
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent


def main():
    scripts = {
        path.stem: path
        for path in sorted(BENCHMARK_DIRECTORY.glob("*.py"))
        if '"__main__"' in path.read_text()
    }
    del scripts["all"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(scripts))
    parser.add_argument("--quick", action="store_true", help="run the short version of each benchmark")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - set(scripts):
        parser.error(f"unknown benchmark: {', '.join(unknown_names)}")
    failed_names = []
    for name in arguments.names or scripts:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, scripts[name], *["--quick"] * arguments.quick]).returncode:
            failed_names.append(name)
    raise SystemExit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    main()
