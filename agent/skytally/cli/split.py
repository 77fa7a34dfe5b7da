"""`skytally split`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from skytally.cli import output
from skytally.cli.options import (
    PATH,
    class_map_option,
    json_option,
    label_format_option,
    unlisted_images_option,
)
from skytally.common.errors import CheckFailedError, InputError
from skytally.common.names import format_names
from skytally.datasets.settings import LabelFormat, UnlistedImages

if TYPE_CHECKING:
    from skytally.split.check import LeakageReport
    from skytally.split.partition_summary import PartitionSummary

_MAX_LISTED = 8


def _parse_partition_weights(
    _context: click.Context, _option: click.Parameter, text: str
) -> tuple[float, ...]:
    try:
        return tuple(float(weight.strip(" %")) for weight in text.replace("/", ",").split(","))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not of the form 70,15,15") from None


def _parse_assignments(_context: click.Context, _option: click.Parameter, text: str | None) -> dict[str, str]:
    assignments: dict[str, str] = {}
    for entry in filter(str.strip, (text or "").split(",")):
        group, _, partition = map(str.strip, entry.rpartition("="))
        if not group or assignments.setdefault(group, partition) != partition:
            raise click.BadParameter(f"{entry!r}: name each group once, as in 20210121=test")
    return assignments


@click.command()
@click.option(
    "--labels", type=PATH, multiple=True, required=True, help="With --check, may be given for each partition."
)
@click.option("--images", type=PATH, help="The image directory, if it is not `images` beside the labels.")
@click.option(
    "--group-by",
    metavar="KEY",
    help="Identifies a flight or area: a field such as source.video, `folder`, `pattern:REGEX` or a CSV.",
)
@click.option("--out", type=PATH, help="A new directory for the split. Without it, the split is only shown.")
@click.option(
    "--shares",
    default="70,15,15",
    callback=_parse_partition_weights,
    show_default=True,
    help="Relative sizes of train, val and test.",
)
@click.option("--folds", type=click.IntRange(2, 100), help="Make this many folds instead.")
@click.option(
    "--assign", metavar="GROUP=PART,...", callback=_parse_assignments, help="Assign groups to partitions."
)
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same split.")
@click.option("--check", is_flag=True, help="Audit an existing split, and exit 1 if it leaks.")
@click.option("--split-by", metavar="KEY", help="With --check: identifies each image's partition.")
@click.option("--compare/--no-compare", default=True, help="Look for near-duplicate images. [default: on]")
@label_format_option
@unlisted_images_option
@class_map_option
@json_option
def command(
    labels: tuple[Path, ...],
    images: Path | None,
    group_by: str | None,
    out: Path | None,
    shares: tuple[float, ...],
    folds: int | None,
    assign: dict[str, str],
    seed: int,
    check: bool,
    split_by: str | None,
    compare: bool,
    label_format: LabelFormat | None,
    unlisted_images: UnlistedImages | None,
    class_map: dict[str, str],
    as_json: bool,
) -> None:
    """Split labelled images so that no flight is in two partitions, or check a split for leakage."""
    from skytally.datasets.reader import read_merged_labels
    from skytally.datasets.unlisted import resolve_unlisted_files
    from skytally.metrics.requirement import describe_omitted_frames
    from skytally.split.check import check_split, read_split_datasets
    from skytally.split.create import SplitSettings, create_split

    if check:
        report = check_split(
            read_split_datasets(labels, images, class_map, label_format),
            split_by,
            group_by,
            compare_images=compare,
            require_images=bool(images),
            progress=output.track_progress,
        )
        _print_partitions(report, report.parts, report.notes, as_json)
        _report_leaks(report, as_json)
        return
    if split_by or len(labels) > 1:
        raise click.UsageError("--split-by and a second --labels are for --check.")
    if not group_by:
        raise click.UsageError("Give --group-by: a split by frame puts each flight in every partition.")
    settings = SplitSettings(
        group_by=group_by, shares=shares, folds=folds, pinned=assign, seed=seed, compare_images=compare
    )
    dataset = resolve_unlisted_files(
        read_merged_labels(labels[0], images, class_map, label_format), unlisted_images, group_by
    )
    # The output holds only listed images, so `calibrate` could no longer detect the omission.
    if out and (omitted_count := dataset.omitted_frame_count):
        raise InputError(f"{labels[0]}: nothing was written. {describe_omitted_frames(omitted_count)}")
    split = create_split(dataset, settings, out, bool(images), output.track_progress)
    _print_partitions(split, split.parts, split.notes, as_json)
    output.print_note(f"Written to {out}." if out else "Nothing was written: give --out.")


def _print_partitions(
    result: object, summaries: "dict[str, PartitionSummary]", notes: list[str], as_json: bool
) -> None:
    for note in notes:
        output.print_note(note)
    if as_json:
        output.print_json(result)
        return
    totals = sum((Counter(summary.objects) for summary in summaries.values()), Counter[str]())
    classes = [name for name, _ in totals.most_common(5)]
    rows = (
        (
            name,
            f"{summary.pictures:,}",
            *(f"{summary.objects[class_name]:,}" for class_name in classes),
            _format_groups(summary.groups),
        )
        for name, summary in summaries.items()
    )
    output.stdout_console.print(output.build_table("", ("partition", "images", *classes, "groups"), rows))


def _format_groups(groups: list[str]) -> str:
    return ", ".join(groups) if len(groups) <= _MAX_LISTED else f"{len(groups):,} groups"


def _report_leaks(report: "LeakageReport", as_json: bool) -> None:
    """Print the leaks in `report`, and raise CheckFailedError if there are any."""
    shared_groups, duplicates = report.shared_groups, report.near_duplicates
    leaks = []
    if shared_groups:
        leaks.append(
            f"{len(shared_groups):,} groups are in more than one partition "
            f"({format_names(shared_groups, _MAX_LISTED)})"
        )
    if report.shared_sources:
        leaks.append(
            f"{len(report.shared_sources):,} source images have Roboflow copies in more than one partition "
            f"({format_names(report.shared_sources, _MAX_LISTED)})"
        )
    if duplicates:
        counts = Counter(duplicate.part for duplicate in duplicates)
        descriptions = (
            f"{counts[name]:,} of {summary.pictures:,} in {name}" for name, summary in report.parts.items()
        )
        leaks.append(f"images with a near-duplicate in another partition: {', '.join(descriptions)}")
    if shared_groups and not as_json:
        rows = (
            (group, *(image_counts.get(partition, 0) for partition in report.parts))
            for group, image_counts in list(shared_groups.items())[:20]
        )
        output.stdout_console.print(
            "", output.build_table("Images of shared groups", ("group", *report.parts), rows)
        )
    if duplicates and not as_json:
        pairs = {
            frozenset(
                {(duplicate.picture, duplicate.part), (duplicate.other, duplicate.other_part)}
            ): duplicate
            for duplicate in duplicates[: 2 * _MAX_LISTED]
        }
        lines = [
            (
                duplicate.picture,
                duplicate.part,
                duplicate.other,
                duplicate.other_part,
                f"{duplicate.likeness:.2f}",
            )
            for duplicate in pairs.values()
        ]
        header = ("image", "partition", "near-duplicate", "partition", "similarity")
        output.stdout_console.print(
            "", output.build_table("The closest near-duplicates", header, lines[:_MAX_LISTED])
        )
    if leaks:
        raise CheckFailedError(f"the split leaks: {'; '.join(leaks)}")
    passed_checks = ["no group is in two partitions"] * (shared_groups is not None) + [
        "no near-duplicates"
    ] * (duplicates is not None)
    output.print_note(f"No leak found: {', and '.join(passed_checks)}.")
