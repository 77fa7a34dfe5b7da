"""A persistent cache of inference results.

- Entries are keyed by pipeline and image content, so a moved file is a cache hit and a modified file is not.
- Each entry is committed immediately, so an interrupted run resumes where it stopped.
- When the cache exceeds `MAX_CACHE_BYTES`, the oldest entries are evicted down to half that size.
- The cache is optional. After an error, the run continues without it and reports a note.
"""

import logging
import sqlite3
from pathlib import Path

import msgspec
import numpy as np

from skytally import __version__
from skytally.camera.source import Image
from skytally.common.files import compute_sha256, get_cache_directory, read_bytes
from skytally.detector.detector import Detector
from skytally.estimation.drift_monitor import compute_image_statistics
from skytally.metrics.boxes import Detections

logger = logging.getLogger(__name__)

MAX_CACHE_BYTES = 1 << 30
PERSISTENT_KEY_PREFIX = "tested "
"""The key prefix of the few entries that cannot be recomputed, and so are never evicted."""
_EXCEEDS_SIZE_SQL = "SELECT 1 FROM pragma_page_count(), pragma_page_size() WHERE page_count * page_size > ?"
_EVICT_SQL = """
DELETE FROM entries WHERE key IN (
    SELECT key FROM (
        SELECT key, sum(length(key) + length(value)) OVER (ORDER BY rowid DESC) AS newer FROM entries
    ) WHERE newer > ? AND key NOT LIKE ?
)"""


class CachedInference(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The detections and statistics of one image. It is encoded as an array, so field order is fixed."""

    size: tuple[int, int]
    brightness: float
    sharpness: float
    table: bytes
    """One row of six doubles per candidate: class index, score and box corners."""
    overflow_warning: str
    """A warning if the model had reached its maximum detection count by this image; otherwise empty."""

    @classmethod
    def from_detections(
        cls, image: Image, detections: Detections, overflow_warning: str
    ) -> "CachedInference":
        table = np.column_stack([detections.class_id, detections.score, detections.xyxy]).astype("<f8")
        return cls(
            (image.shape[1], image.shape[0]),
            *compute_image_statistics(image),
            table.tobytes(),
            overflow_warning,
        )

    @property
    def detections(self) -> Detections:
        return Detections.from_candidates(np.frombuffer(self.table, "<f8"))


_INFERENCE_DECODER = msgspec.msgpack.Decoder(CachedInference)


def get_cache_path() -> Path:
    """Return the path of the cache database."""
    return get_cache_directory() / "outputs-1.sqlite"


class KeyValueCache:
    """A local SQLite store of bytes by key. An absent entry reads as empty bytes."""

    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None
        self.notes: list[str] = []
        try:
            get_cache_path().parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(get_cache_path(), isolation_level=None)
            self._database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)"
            )
        except (OSError, sqlite3.Error) as error:
            self._disable_cache(error)

    def get(self, key: str) -> bytes:
        rows = self._execute_sql("SELECT value FROM entries WHERE key = ?", key)
        return rows[0][0] if rows else b""

    def put(self, key: str, value: bytes) -> None:
        self._execute_sql("INSERT OR REPLACE INTO entries VALUES (?, ?)", key, value)

    def close(self) -> None:
        """Evict the oldest entries if the database exceeds `MAX_CACHE_BYTES`, then disconnect."""
        if self._execute_sql(_EXCEEDS_SIZE_SQL, MAX_CACHE_BYTES):
            self._execute_sql(_EVICT_SQL, MAX_CACHE_BYTES // 2, f"{PERSISTENT_KEY_PREFIX}%")
            self._execute_sql("VACUUM")
            logger.info("Cache %s exceeded %d bytes; evicted old entries", get_cache_path(), MAX_CACHE_BYTES)
        self._close_connection()

    def _close_connection(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _execute_sql(self, statement: str, *values: object) -> list[tuple[bytes]]:
        try:
            return self._database.execute(statement, values).fetchall() if self._database else []
        except sqlite3.Error as error:
            self._disable_cache(error)
            return []

    def _disable_cache(self, error: Exception) -> None:
        logger.warning("Cache %s is disabled for this run", get_cache_path(), exc_info=error)
        self._close_connection()
        self.notes.append(
            f"Model outputs are not being cached: {get_cache_path()}: {error}. It is safe to delete."
        )


class InferenceCache:
    """The inference results of one detector pipeline, by image digest."""

    def __init__(self, store: KeyValueCache, detector: Detector) -> None:
        identity = (
            __version__,
            detector.pipeline,
            detector.classes,
            detector.model_class_names,
            detector.provider,
        )
        self._pipeline_digest = compute_sha256(msgspec.json.encode(identity, order="sorted"))
        self._store = store

    def compute_digest(self, path: Path) -> str:
        """Return the SHA-256 of the file at `path`, reading it only if its `stat` has changed."""
        status = path.stat()
        signature = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        key = f"file {path.absolute()!a} {signature}"
        if cached := self._store.get(key):
            return cached.hex()
        digest = compute_sha256(read_bytes(path))
        self._store.put(key, bytes.fromhex(digest))
        return digest

    def get(self, digest: str) -> CachedInference | None:
        """Return the result for the image with `digest`, or None if it is absent or corrupt."""
        if not (encoded := self._store.get(f"{self._pipeline_digest} {digest}")):
            return None
        try:
            return _INFERENCE_DECODER.decode(encoded)
        except msgspec.DecodeError:
            logger.debug("Ignoring corrupt cache entry for image %s", digest, exc_info=True)
            return None

    def put(self, digest: str, output: CachedInference) -> None:
        self._store.put(f"{self._pipeline_digest} {digest}", msgspec.msgpack.encode(output))
