"""The result of one flight's audit, and its description in sentences."""

from msgspec import Struct

from skytally.audit.log_verifier import Integrity, IntegrityFinding
from skytally.audit.reference_evidence import InjectedGroundCell
from skytally.reports.formatting import format_verdict
from skytally.schema.records import ESTIMATOR_VERSION
from skytally.schema.summary import Failure, Summary

_MAX_LISTED_CELLS = 8
_INTEGRITY_HEADLINES = {
    "sealed": "The log is sealed: every record and image is as it was signed.",
    "unsealed": "The log is unsealed: it is truncated, as by a power loss. What remains is as it was signed.",
    "damaged": "The log is damaged. The metrics come from the records that can still be read.",
    "altered": "The log was altered after it was written. Do not rely on its metrics.",
}


class LastPosition(Struct, frozen=True):
    """The aircraft's last logged position, in a log that has no end record."""

    lat_deg: float
    lon_deg: float
    height_m: float | None
    utc: str
    age_s: float
    """The time from this position to the log's last record."""

    def __str__(self) -> str:
        height_text = "" if self.height_m is None else f", {self.height_m:.0f} m above take-off"
        return (
            f"{self.lat_deg:.5f}, {self.lon_deg:.5f}{height_text}, at {self.utc}, "
            f"{self.age_s:.0f} s before the log ends"
        )


class AuditResult(Summary, frozen=True, kw_only=True):
    """The output of `audit --json`; field names are public.

    The inherited fields are recomputed, with any late labels and threshold overrides.
    """

    integrity: Integrity
    passed: bool
    """Whether the log is sealed, its key is trusted and every published summary matches the records."""
    findings: list[IntegrityFinding]
    key: str
    key_trusted: bool
    witnessed_heads: int | None
    """The number of station checkpoints that match the log. None if no station was queried."""
    unknown_records: int
    """The number of records of unknown types, which were verified and skipped."""
    published_summaries: int
    recomputed_summaries: int
    figures_agree: bool | None
    """Whether the published summaries match the records. None if none could be recomputed."""
    estimates_agree: bool | None
    """False with `figures_agree` true means that the estimator version differs and only the counts match."""
    disagreement: str
    """The first mismatch between a published and a recomputed summary."""
    as_flown: Summary | None
    """The last summary that the drone published."""
    late_labels: int
    rescored: bool
    at_flown_thresholds: Summary | None
    """If `rescored`, the result without the threshold overrides. The inherited fields are then a what-if."""
    notes: list[str]

    folder: str
    drone: str
    model: str
    model_sha256: str
    flown_with: str
    """The Skytally version that wrote the log."""
    began_utc: str
    duration_s: float
    blind_s: float
    """The total time without a camera signal."""
    offline_s: float | None
    """None if nothing shows that the flight had a link."""
    restarts: int
    finds: int
    last_position: LastPosition | None

    @property
    def actual_summary(self) -> Summary:
        """The result at the thresholds that were flown, with any late labels."""
        return self.at_flown_thresholds or self

    @property
    def actual_failures(self) -> list[Failure]:
        """The failures of `actual_summary`, including low recall earlier in the flight."""
        summary = self.actual_summary
        earlier: list[Failure] = (
            ["missed_objects"] if summary.had_missed_objects and self.has_usable_metrics else []
        )
        return list(dict.fromkeys([*earlier, *summary.failures]))

    @property
    def integrity_text(self) -> str:
        """The integrity state, followed by every other reason to doubt the log."""
        qualifiers = {
            "key not trusted": not self.key_trusted,
            "metrics disagree": self.disagreement,
            "only counts checked": self.has_only_counts_verified,
        }
        return ", ".join([self.integrity, *(text for text, applies in qualifiers.items() if applies)])

    @property
    def verdict_text(self) -> str:
        """The verdict at the thresholds that were flown, with its failures and limitations."""
        summary = self.actual_summary
        text = format_verdict(summary.verdict, summary.failures)
        if len(self.actual_failures) > len(summary.failures):
            return f"{text}, missed people earlier in the flight"
        if self.integrity != "sealed" and summary.verdict == "ok":
            return f"{text} in the surviving records"
        return text if self.calibrated else f"{text}, uncalibrated"

    reference_finds: int
    """The number of finds that are subjects of a reference pass. `finds` excludes them."""
    injected_ground_cells: list[InjectedGroundCell]

    @property
    def has_usable_metrics(self) -> bool:
        """Whether the records are the drone's: unaltered, and signed with a trusted key."""
        return self.key_trusted and self.integrity != "altered"

    @property
    def has_only_counts_verified(self) -> bool:
        """Whether the counts match but the estimates, from another estimator version, do not."""
        return bool(self.figures_agree and not self.estimates_agree)

    @property
    def weakest_class_text(self) -> str:
        """The class with the lowest recall, and its value; empty unless several classes have a recall.

        Overall recall would let an easy class, such as cars, mask missed people.
        """
        recalls = [
            (metrics.recall.value, class_name)
            for class_name, metrics in self.classes.items()
            if metrics.recall.value is not None
        ]
        return "{1} {0:.2f}".format(*min(recalls)) if len(recalls) > 1 else ""

    @property
    def low_recall_cells_text(self) -> str:
        """The ground positions with the lowest injected recall under the required recall; empty if none."""
        cells = [cell for cell in self.injected_ground_cells if cell.is_low]
        cells.sort(key=lambda cell: cell.found / cell.total)
        entries = [
            f"{cell.lat_deg:.5f}, {cell.lon_deg:.5f} ({cell.name}: {cell.found} of {cell.total})"
            for cell in cells[:_MAX_LISTED_CELLS]
        ]
        if len(cells) > len(entries):
            entries.append(f"and {len(cells) - len(entries):,} more")
        return f"Too few injected targets were found around: {'; '.join(entries)}." if cells else ""

    @property
    def statement(self) -> list[str]:
        """Four lines: the headline, then the results for the key, the checkpoints and the summaries."""
        headline = _INTEGRITY_HEADLINES[self.integrity]
        if self.integrity == "sealed" and self.disagreement:
            headline = "The log is sealed, but its records do not match the published metrics."
        elif self.integrity != "altered" and not self.key_trusted:
            headline = (
                f"The log is {self.integrity}, but nothing here shows that it was the drone that signed it. "
                "Do not rely on its metrics."
            )
        return [headline, self._describe_key(), self._describe_checkpoints(), self._describe_summaries()]

    def _describe_key(self) -> str:
        if self.key_trusted:
            return f"Its key, {self.key[:16]}…, is one that you trust."
        untrusted_text = f"Its key, {self.key[:16]}…, is not one that you trust"
        if self.integrity == "altered":
            return f"{untrusted_text}."
        return (
            f"{untrusted_text}, so anyone with access to the storage card could have re-signed it. "
            "Pass the drone's drone.key.pub or the station's drone-keys.pub to --trust. "
            "A station trusts a new or changed key after `skytally keys --accept`."
        )

    def _describe_checkpoints(self) -> str:
        if self.witnessed_heads is None:
            return "No station was queried for checkpoints."
        if not self.witnessed_heads:
            return "No checkpoint that the station received in flight matches this log."
        return f"Station checkpoints that match the log: {self.witnessed_heads:,}."

    def _describe_summaries(self) -> str:
        if self.figures_agree is None:
            return "No published summary could be recomputed."
        if not self.figures_agree:
            return f"The published metrics do not match the records: {self.disagreement}."
        count_text = f"{self.recomputed_summaries:,} of {self.published_summaries:,}"
        outcome = self._describe_estimator_difference() if self.has_only_counts_verified else "They agree."
        return f"Published summaries recomputed from the records: {count_text}. {outcome}"

    def _describe_estimator_difference(self) -> str:
        assert self.as_flown is not None
        flown_verdict = f"; the drone's last verdict was {self.as_flown.verdict}" * self.has_usable_metrics
        return (
            "Their counts agree. Their ratios, confidence intervals and verdicts could not be checked: "
            f"Skytally {self.flown_with} wrote the log with another estimator version. The values here are "
            f"from version {ESTIMATOR_VERSION}{flown_verdict}."
        )
