"""The public keys of a station's drones, in a text file that `--trust` reads.

- The first key that a drone presents over an authenticated connection is trusted (trust on first use).
- Any other key is recorded as a comment, and is untrusted until an operator accepts it.
- The file is append-only and is reloaded when it changes, so `skytally keys` works while the station runs.
"""

import logging
import re
import threading
from pathlib import Path
from typing import NamedTuple

from skytally.common.errors import InputError
from skytally.common.files import read_text
from skytally.ground.database import StationDatabase

logger = logging.getLogger(__name__)

KEYS_FILE = "drone-keys.pub"
FINGERPRINT_LENGTH = 16
MAX_UNTRUSTED_KEYS_PER_DRONE = 100
_FILE_HEADER = "# Drones' public keys, for --trust. `skytally keys --accept KEY` trusts an untrusted one."
_UNTRUSTED_PREFIX = "# untrusted "
_LINE_PATTERN = re.compile(rf"\s*({_UNTRUSTED_PREFIX})?([0-9a-fA-F]{{64}})\s+([^#\s][^#]*?)\s*(?:#.*)?")


class DroneKey(NamedTuple):
    """A drone name and a public key in hexadecimal."""

    drone: str
    key: str

    def __str__(self) -> str:
        return f"{self.key} {self.drone}"

    @property
    def accept_command(self) -> str:
        return f"skytally keys --accept {self.key[:FINGERPRINT_LENGTH]}"


class DroneKeyStore:
    """The keys in the station's `directory`. Thread-safe. Raises `InputError` if the file is unreadable."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / KEYS_FILE
        self._lock = threading.RLock()
        self._is_trusted_by_key: dict[DroneKey, bool] = {}
        self._file_version: tuple[int, int] | None = None
        self._latest_keys: dict[str, DroneKey] = {}
        """By drone name: the key of its last checkpoint since the station started."""
        self._reload_file()

    def migrate_database(self, database: StationDatabase) -> None:
        """Create the file if it is missing, with the keys of the checkpoints that `database` already has."""
        if not self.path.exists():
            self._append_line(_FILE_HEADER)
            for drone, checkpoint in database.read_first_checkpoints():
                self.record_key(DroneKey(drone, checkpoint.key), is_authenticated=True)

    def list_keys(self, *, trusted: bool, drone: str | None = None) -> list[DroneKey]:
        """Return the trusted or the untrusted keys of `drone`, or of all drones, oldest first."""
        with self._lock:
            try:
                self._reload_file()
            except InputError:  # such as during an edit; the station must keep running
                logger.warning("Cannot reload %s; keeping the previous keys", self.path, exc_info=True)
            return [
                entry
                for entry, is_trusted in self._is_trusted_by_key.items()
                if is_trusted == trusted and drone in (None, entry.drone)
            ]

    def get_trusted_keys(self, drone: str) -> list[str]:
        """Return the hexadecimal keys that are trusted for `drone`."""
        return [entry.key for entry in self.list_keys(trusted=True, drone=drone)]

    def format_trusted_keys(self) -> str:
        """Return the trusted keys in the format of `--trust`."""
        return "".join(f"{entry}\n" for entry in self.list_keys(trusted=True))

    @property
    def fault_messages(self) -> list[str]:
        """A message for the crew about each drone that currently signs with an untrusted key."""
        with self._lock:
            trusted_keys = set(self.list_keys(trusted=True))
            known_drones = {entry.drone for entry in trusted_keys}
            return [
                f"{entry.drone} signs with a {'changed' if entry.drone in known_drones else 'new'} key, so "
                f"its logs will not pass an audit. If that is expected, run: {entry.accept_command}"
                for entry in self._latest_keys.values()
                if entry not in trusted_keys
            ]

    def record_checkpoint_key(self, entry: DroneKey, *, is_authenticated: bool) -> None:
        """Record the key of a checkpoint that has just arrived, as `record_key` does."""
        with self._lock:
            self._latest_keys[entry.drone] = entry
            self.record_key(entry, is_authenticated=is_authenticated)

    def record_key(self, entry: DroneKey, *, is_authenticated: bool) -> None:
        """Record `entry`. It is trusted only if `is_authenticated` and its drone has no trusted key yet."""
        with self._lock:
            if is_authenticated and not self.get_trusted_keys(entry.drone):
                logger.info("Trusting the first key of drone %s: %s", entry.drone, entry.key)
                self._is_trusted_by_key[entry] = True
                self._append_line(str(entry))
            elif (
                len(self.list_keys(trusted=False, drone=entry.drone)) < MAX_UNTRUSTED_KEYS_PER_DRONE
                and entry not in self._is_trusted_by_key
            ):
                logger.warning("Drone %s has an untrusted key: %s", entry.drone, entry.key)
                self._is_trusted_by_key[entry] = False
                self._append_line(f"{_UNTRUSTED_PREFIX}{entry}")

    def accept_key(self, prefix: str) -> DroneKey:
        """Trust the untrusted key that starts with `prefix`. Raise `InputError` unless exactly one does."""
        matches = [entry for entry in self.list_keys(trusted=False) if entry.key.startswith(prefix.lower())]
        if len(prefix) < FINGERPRINT_LENGTH or len(matches) != 1:
            raise InputError(
                f"--accept must be the first {FINGERPRINT_LENGTH} or more digits of exactly one untrusted "
                f"key in {self.path}, got {prefix!r}, which matches {len(matches)}"
            )
        if not self._append_line(str(matches[0])):
            raise InputError(f"cannot write {self.path}")
        return matches[0]

    def _reload_file(self) -> None:
        if not self.path.exists():
            return
        status = self.path.stat()
        if self._file_version != (version := (status.st_size, status.st_mtime_ns)):
            self._file_version = version
            matches = filter(None, map(_LINE_PATTERN.fullmatch, read_text(self.path).splitlines()))
            keys: dict[DroneKey, bool] = {}
            for match in matches:
                entry = DroneKey(match[3], match[2].lower())
                keys[entry] = keys.get(entry) or not match[1]
            self._is_trusted_by_key = keys

    def _append_line(self, line: str) -> bool:
        """Append `line` and return whether that succeeded. A full disk must not stop the station."""
        try:
            with self.path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                separator = "" if file.read() in (b"", b"\n") else "\n"  # an editor may omit the last newline
                file.write(f"{separator}{line}\n".encode())
        except OSError:
            logger.exception("Cannot write to %s", self.path)
            return False
        return True
