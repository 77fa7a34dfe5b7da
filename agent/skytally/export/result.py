"""The result of an export. Every omitted item is counted."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class ExportResult:
    """The output of `export --json`; field names and counter keys are public."""

    format: str
    out: str
    integrity: dict[str, str] = field(default_factory=dict)
    """The integrity state of each log, by flight ID."""
    key_trusted: dict[str, bool] = field(default_factory=dict)
    """Whether each log's signing key is trusted, by flight ID."""
    written: Counter[str] = field(default_factory=Counter)
    """Exported item counts, by item type."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Omitted item counts, by reason."""
    notes: list[str] = field(default_factory=list)
