"""Write flights as TABLE/flight=ID/rows.parquet, which DuckDB, pandas and Spark read as Hive partitions.

Every flight has a file for every table, with the same schema, so a query never hits a missing column.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from skytally.audit.verified_flight import VerifiedFlight
from skytally.datasets.writer import ensure_parent_directory
from skytally.export.result import ExportResult
from skytally.export.tables import TABLE_COLUMNS, Row, iter_rows

_MAX_BUFFERED_ROWS = 50_000
_ARROW_TYPES = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    datetime: pa.timestamp("ms", "UTC"),
}
_SCHEMAS = {
    table: pa.schema([(name, _ARROW_TYPES[column_type]) for name, column_type in columns.items()])
    for table, columns in TABLE_COLUMNS.items()
}


def write_parquet(flights: Iterable[VerifiedFlight], directory: Path, result: ExportResult) -> None:
    """Write one partition per flight and table in `directory`."""
    for flight in flights:
        # Readers percent-decode a partition's name and split it at `=`.
        partition = "".join(quote(char) if char in "%=" else char for char in flight.header.flight_id)
        with ExitStack() as stack:
            writers = {}
            for table, schema in _SCHEMAS.items():
                path = ensure_parent_directory(directory / table / f"flight={partition}" / "rows.parquet")
                writers[table] = stack.enter_context(pq.ParquetWriter(path, schema, compression="zstd"))
            buffers: dict[str, list[Row]] = {table: [] for table in _SCHEMAS}
            for table, row in iter_rows(flight):
                buffers[table].append(row)
                result.written[table] += 1
                if len(buffers[table]) == _MAX_BUFFERED_ROWS:
                    _flush_rows(writers[table], buffers[table])
            for table, writer in writers.items():
                _flush_rows(writer, buffers[table])


def _flush_rows(writer: pq.ParquetWriter, rows: list[Row]) -> None:
    if rows:
        writer.write_table(pa.table(list(map(list, zip(*rows, strict=True))), schema=writer.schema))
        rows.clear()
