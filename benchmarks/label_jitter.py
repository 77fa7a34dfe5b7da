"""How far recall and mean IoU move when exact labels are replaced by a volunteer's boxes or taps.

Every frame of four real HIT-UAV days is scored by the on-board matching. Each recall is compared
with two references: the data set's own boxes at IoU 0.5, and their exact centres matched by position. The
difference between those two is the detections that lie on a person with an IoU under 0.5.
"""

import argparse

from support.imprecise_labels import LABEL_STYLES, LabelStyle, score_labels
from support.replays import detect_starter_days, load_real_replay

DAYS = ("20210116", "20210118", "20210121", "20210123")
MAX_RECALL_CHANGE = 0.02
EXACT_CENTRES = LabelStyle("point", 0.5, 0, is_tap=True)


def print_table(title, replays):
    """Print one row for each label style. Return the largest change of recall that imprecision causes."""
    header, scenes = replays[0].flight, [scene for replay in replays for scene in replay.scenes]
    iou_recall, exact_iou = score_labels(header, scenes)
    position_recall, _ = score_labels(header, scenes, EXACT_CENTRES)
    print(
        f"\n{title}, {sum(len(boxes) for _, boxes in scenes)} people. Exact labels: mean IoU {exact_iou:.3f},"
    )
    print(f"recall {iou_recall:.3f} at IoU 0.5 and {position_recall:.3f} by position.")
    print(f"{'labels':24} recall  vs IoU  vs position  mean IoU  recall if taken as exact")
    changes = []
    for name, style in LABEL_STYLES.items():
        recall, mean_iou = score_labels(header, scenes, style)
        recall_as_exact, _ = score_labels(header, scenes, style._replace(fit="exact"))
        changes.append(abs(recall - (iou_recall if style.fit == "tight" else position_recall)))
        iou_text = "-" if mean_iou is None else f"{mean_iou:.3f}"
        print(
            f"{name:24} {recall:6.3f} {recall - iou_recall:+7.3f} {recall - position_recall:+12.3f} "
            f"{iou_text:>9} {recall_as_exact:25.3f}"
        )
    return max(changes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use the last two days only")
    days = DAYS[-2:] if parser.parse_args().quick else DAYS
    print_table("Baseline detector", [load_real_replay(day, ["person"]) for day in days])
    max_change = print_table("Starter", detect_starter_days(days))
    if max_change >= MAX_RECALL_CHANGE:
        raise SystemExit(f"The starter's recall moved by {max_change:.3f}; the limit is {MAX_RECALL_CHANGE}")


if __name__ == "__main__":
    main()
