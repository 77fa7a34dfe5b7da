"""The calibration file, data card and report. Either all three are written or none."""

from contextlib import ExitStack
from pathlib import Path

import msgspec

from skytally.calibrate.report import render_data_card, render_report
from skytally.calibrate.settings import CalibrateSettings
from skytally.calibrate.study import Study
from skytally.common.errors import InputError
from skytally.common.files import replace_atomically
from skytally.datasets.writer import check_regular_file
from skytally.detector.calibration_file import read_calibration


def resolve_output_paths(output_path: Path, settings: CalibrateSettings) -> dict[str, Path]:
    """Return the output paths by kind, for a calibration file at `output_path`.

    Raises InputError if it would replace anything but a calibration. Call it before inference to fail early.
    """
    if output_path.is_dir():
        raise InputError(f"{output_path}: is a directory; set --out to a file name, such as calibration.json")
    check_regular_file(output_path)
    inputs = (settings.labels, settings.test_labels, settings.train_labels, Path(settings.detector.model))
    if output_path.resolve() in {path.resolve() for path in inputs if path}:
        raise InputError(f"{output_path}: is one of the inputs; set --out to another path")
    if output_path.exists() and output_path.stat().st_size:
        try:
            read_calibration(output_path)
        except InputError as error:
            raise InputError(
                f"{output_path}: exists and is not a calibration file; set --out to another path"
            ) from error
    return {
        "calibration": output_path,
        "data_card": output_path.with_name(f"{output_path.stem}-data-card.md"),
        "report": output_path.with_name(f"{output_path.stem}-report.html"),
    }


def save_study(study: Study, output_path: Path) -> dict[str, Path]:
    """Write the calibration to `output_path`, with its data card and report, and return the paths by kind."""
    paths = resolve_output_paths(output_path, study.settings)
    contents = {
        "calibration": msgspec.json.format(msgspec.json.encode(study.calibration)) + b"\n",
        "data_card": render_data_card(study).encode(errors="replace"),
        "report": render_report(study).encode(errors="replace"),
    }
    with ExitStack() as stack:
        for kind, path in paths.items():
            stack.enter_context(replace_atomically(path)).write_bytes(contents[kind])
    return paths
