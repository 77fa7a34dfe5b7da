"""Terminal output of a flight's reference pass."""

from collections.abc import Iterator

from rich.text import Text

from skytally.cli.output import format_estimate_with_interval
from skytally.reports.formatting import describe_basis, describe_reference_pass
from skytally.schema.reference import REGION_GRID_SIZE
from skytally.schema.summary import Summary


def render_reference_pass(summary: Summary) -> Iterator[Text]:
    """Yield the estimates of the reference pass, if there is one, and what the crew should do about it."""
    status = summary.reference
    if status.state == "none":
        return
    yield Text(f"{describe_reference_pass(summary)} {describe_basis(summary)}".rstrip())
    for name in status.subjects:
        metrics = summary.classes[name]
        expected, reference, injected = map(
            format_estimate_with_interval,
            (metrics.expected_recall, metrics.reference_recall, metrics.injected_recall),
        )
        yield Text(f"Recall for {name}: expected {expected}, reference {reference}, injected {injected}")
    for text in (*status.disagreements.values(), status.advice):
        if text not in summary.reason:
            yield Text(text, "yellow")


def render_injection_regions(summary: Summary) -> Iterator[Text]:
    """Yield each class's injected targets by image region, with the rows separated by bars."""
    for name, regions in summary.reference.regions.items():
        cells = [f"{counts.found}/{counts.total}" for counts in regions]
        rows = (cells[start : start + REGION_GRID_SIZE] for start in range(0, len(cells), REGION_GRID_SIZE))
        yield Text(f"Injected {name} targets found, by image row: {' | '.join(map(' '.join, rows))}")
