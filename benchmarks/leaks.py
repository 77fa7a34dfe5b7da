"""Measure how well image similarity separates HIT-UAV's published split, which leaks, from a split by day."""

import argparse
from pathlib import Path

from skytally.common.progress import ignore_progress
from skytally.datasets.groups import get_groups
from skytally.datasets.lookup import locate_images
from skytally.datasets.reader import read_labels
from skytally.split.near_duplicates import MIN_SIMILARITY, SimilarityIndex

LABELS_PATH = Path(__file__).parents[2] / "shared" / "data" / "hit-uav" / "labels.json"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use every fifth image")
    stride = 5 if parser.parse_args().quick else 1
    dataset = read_labels(LABELS_PATH)
    dataset = dataset.select_images(range(0, len(dataset.images), stride))
    index = SimilarityIndex(locate_images(dataset), ignore_progress)
    print(f"| split by | images | near-duplicates across partitions (≥ {MIN_SIMILARITY}) | max similarity |")
    print("|---|---|---|---|")
    for key in ("published_split", "date_captured"):
        partitions = get_groups(dataset, key)
        duplicate_count = len(index.find_near_duplicates(partitions))
        pairs = index.find_near_duplicates(partitions, min_similarity=0)
        similarities = [pair.similarity for pair in pairs]
        print(f"| `{key}` | {len(dataset.images):,} | {duplicate_count:,} | {max(similarities):.2f} |")


if __name__ == "__main__":
    main()
