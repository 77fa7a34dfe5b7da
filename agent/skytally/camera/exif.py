"""Read an image file's EXIF orientation, which OpenCV applies but does not report."""

import logging
import re
import struct
from pathlib import Path

logger = logging.getLogger(__name__)

_MAX_HEADER_BYTES = 1 << 17
_ORIENTATION_TAG = 0x0112
_ENTRY_BYTES = 12
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
# EXIF data is a TIFF structure. It follows one of these identifiers in a JPEG and in a PNG.
_EXIF_START = re.compile(rb"Exif\0\0|eXIf")


def read_orientation(path: Path) -> int:
    """Return the orientation tag (1 to 8) of the JPEG, PNG or TIFF at `path`; 1 if it has no valid one."""
    try:
        if not path.is_file():  # a flight log may name any path, and opening a pipe would block
            return 1
        with path.open("rb") as file:
            header, start = file.read(_MAX_HEADER_BYTES), 0
            if not header.startswith(_TIFF_SIGNATURES):
                if not (match := _EXIF_START.search(header)):
                    return 1
                start = match.end()
            byte_order = "<" if header.startswith(b"II", start) else ">"
            file.seek(start + struct.unpack_from(f"{byte_order}I", header, start + 4)[0])
            (entry_count,) = struct.unpack(f"{byte_order}H", file.read(2))
            entries = struct.iter_unpack(f"{byte_order}H6xH2x", file.read(entry_count * _ENTRY_BYTES))
    except (OSError, struct.error):
        logger.debug("Cannot read the EXIF orientation of %s", path, exc_info=True)
        return 1
    return next((value for tag, value in entries if tag == _ORIENTATION_TAG and 1 <= value <= 8), 1)
