"""Compare `skytally run`, with logging, evaluation and MQTT enabled, against Ultralytics and SAHI.

Requires Linux, ffmpeg, Mosquitto and ../shared/data. The first run installs the peers: see speed_setup.py.

The frame rate is measured from a process's first result to its last, so it excludes the peers' slow start-up.
Memory is the peak resident size. Each 1080p metric is the median of interleaved rounds.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import speed_setup as setup
from speed_runner import CLASS_OPTIONS, CLASSES, THRESHOLD, SkytallyRunner, run_peer

from skytally.datasets.reader import read_labels
from skytally.flightlog.reader import read_records
from skytally.metrics.boxes import Detections, GroundTruth
from skytally.metrics.matcher import match_detections
from skytally.schema.calibration import Matching
from skytally.schema.records import Injection
from support.external_services import MosquittoBroker, find_free_port

TILE_PX, TILE_OVERLAP = 640, 0.2
TILE_OPTIONS = ["--tile-px", TILE_PX, "--tile-overlap", TILE_OVERLAP]
CAMERA_FRAMES_PER_S = 30


def print_row(metric, skytally_value, peer_value, target, is_met):
    print(
        f"| {metric} | {skytally_value} | {peer_value} | {target} | {'met' if is_met else 'MISSED'} |",
        flush=True,
    )


def print_ratio_row(metric, skytally_value, peer_value, target):
    cells = f"{skytally_value:.3g} ({skytally_value / peer_value:.2f}×)", f"{peer_value:.3g}"
    print_row(
        metric, *cells, f"{target:g}×" if target > 1 else "ahead", skytally_value / peer_value >= target
    )


def print_memory_row(metric, peak_mb, limit_mb, peer_text=""):
    print_row(f"peak memory, {metric}", f"{peak_mb:.0f} MB", peer_text, f"{limit_mb} MB", peak_mb <= limit_mb)


def benchmark_video(skytally, optimized_model, video, labels, exports, round_count):
    """Print the 1080p rows of frame rate, memory and start-up."""
    label_options = [*CLASS_OPTIONS, "--labels", labels]
    runners = {
        "same file": lambda: skytally.run(setup.MODEL_PATH, video, *label_options),
        "Ultralytics": lambda: run_peer("ultralytics", setup.MODEL_PATH, video),
        "OpenVINO": lambda: run_peer("ultralytics", exports[0], video),
        "optimised": lambda: skytally.run(optimized_model, video, *label_options),
        "tuned": lambda: run_peer("ultralytics", exports[1], video),
    }
    rounds = [{name: run() for name, run in runners.items()} for _ in range(round_count)]
    rate, first_result_s, peak_mb = (
        {name: median(getattr(results[name], field) for results in rounds) for name in runners}
        for field in ("frames_per_s", "first_result_s", "peak_mb")
    )
    for name, peer_label, peer_name, target in (
        ("same file", "the original", "Ultralytics", 1.4),
        ("optimised", "the original", "Ultralytics", 5),
        ("optimised", "OpenVINO int8, 640×640", "OpenVINO", 2),
        ("optimised", "OpenVINO int8, 640×384", "tuned", 1),
    ):
        metric = f"1080p frames/s, {name}, against Ultralytics on {peer_label}"
        print_ratio_row(metric, rate[name], rate[peer_name], target)
    for name in ("same file", "optimised"):
        print_memory_row(f"1080p, {name}", peak_mb[name], 200, f"{peak_mb['Ultralytics']:.0f} MB")
    for name in ("same file", "optimised"):
        skytally_value, peer_value = first_result_s[name], first_result_s["Ultralytics"]
        print_row(
            f"start to first detection, {name}",
            f"{skytally_value:.2f} s",
            f"{peer_value:.2f} s",
            "1 s and 1/3 of the peer",
            skytally_value <= min(1, peer_value / 3),
        )


def benchmark_search_memory(skytally, metric, limit_mb, model, video, labels, *extra_options):
    """Print the peak memory of a flight with telemetry, terrain, a reference pass and target injection."""
    run = skytally.run(
        model,
        video,
        *(*CLASS_OPTIONS, "--labels", labels, "--reference-frames", "1-2", *extra_options),
        *("--telemetry", setup.write_subtitles(skytally.temp_directory / "telemetry.srt", 900)),
        *("--hfov-deg", 70, "--terrain", setup.TERRAIN_PATH, "--takeoff-elevation-m", 1600),
    )
    records = read_records(Path(run.result["flights"][0]))
    injection_count = sum(isinstance(record, Injection) and bool(record.targets) for record in records)
    print_memory_row(f"{metric}, with terrain and {injection_count} injections", run.peak_mb, limit_mb)


def benchmark_starter_memory(skytally, video, labels, thermal_frame_count):
    thermal = skytally.temp_directory / "20210116"
    thermal.mkdir()
    for path in sorted((setup.THERMAL_DIRECTORY / "images" / "20210116").iterdir())[:thermal_frame_count]:
        (thermal / path.name).symlink_to(path)
    for description, *arguments in (
        ("its own 640×512 thermal frames", thermal, "--labels", setup.THERMAL_DIRECTORY / "labels.json"),
        ("the 1080p video", video, "--labels", labels, "--map", "swimmer=person"),
    ):
        print_memory_row(f"starter on {description}", skytally.run("starter", *arguments).peak_mb, 150)


def benchmark_tiling(skytally, optimized_model, image_directory):
    labels = setup.SEA_DIRECTORY / "instances.json"
    images = {image.name: image for image in read_labels(labels, class_map={"swimmer": "person"}).images}
    ground_truths = [
        GroundTruth.from_label_boxes(images[path.name].label_boxes, CLASSES)
        for path in sorted(image_directory.iterdir())
    ]

    def compute_recall(candidates_per_frame):
        detections = [
            Detections.from_candidates(candidates).filter_by_threshold([THRESHOLD] * 2)
            for candidates in candidates_per_frame
        ]
        true_positive_count = sum(
            match_detections(*pair, Matching()).is_true_positive.sum()
            for pair in zip(detections, ground_truths, strict=True)
        )
        return true_positive_count / sum((~ground_truth.ignore).sum() for ground_truth in ground_truths)

    peer = run_peer("sahi", setup.MODEL_PATH, image_directory, TILE_PX, TILE_OVERLAP)
    for name, model, target in (("same file", setup.MODEL_PATH, 2), ("optimised", optimized_model, 4)):
        run = skytally.run(model, image_directory, *CLASS_OPTIONS, *TILE_OPTIONS, "--labels", labels)
        # Frames complete in pairs, which skews so short a run, so use the total time, including start-up.
        print_ratio_row(
            f"4K frames/s in tiles, {name}, against SAHI",
            len(ground_truths) / run.total_s,
            peer.frames_per_s,
            target,
        )
        skytally_value, peer_value = (
            compute_recall(frame.candidates for frame in run.frames),
            compute_recall(peer.result["candidates"]),
        )
        print_row(
            f"4K recall in tiles, {name}",
            f"{skytally_value:.3f}",
            f"{peer_value:.3f}",
            "no lower",
            skytally_value >= peer_value,
        )


def benchmark_overhead(skytally, optimized_model, video, labels):
    """Print the CPU overhead per frame, including 1080p resizing. soak.py checks that it does not grow."""
    _, timings = skytally.run_with_probe(
        optimized_model, video, *CLASS_OPTIONS, "--labels", labels, "--threads", 1
    )
    skytally_value = 1000 * np.diff(timings["overhead_cpu_s"]).mean()
    print_row(
        "CPU per frame excluding decoding and inference, every frame labelled",
        f"{skytally_value:.2f} ms",
        "",
        "1 ms",
        skytally_value <= 1,
    )


def benchmark_live_latency(skytally, optimized_model, video, duration_s):
    """Print the latency from decoding a frame to logging it, which is when its alerts reach the link."""
    address = f"tcp://127.0.0.1:{find_free_port()}"
    ffmpeg_options = [
        "-re",
        "-stream_loop",
        "-1",
        "-i",
        video,
        "-c",
        "copy",
        "-f",
        "mpegts",
        f"{address}?listen=1",
    ]
    with subprocess.Popen(["ffmpeg", "-v", "quiet", "-nostdin", *ffmpeg_options]) as camera:
        try:
            run, timings = skytally.run_with_probe(
                optimized_model, address, *CLASS_OPTIONS, stop_after_s=duration_s
            )
        finally:
            camera.kill()
    skytally_value = 1000 * np.percentile([frame.t_s - frame.at_s for frame in run.frames], 99)
    limit_ms = 1000 * (2 * np.median(timings["inference_s"]) + 1 / CAMERA_FRAMES_PER_S)
    metric = f"live stream, capture to alert, 99th percentile of {len(run.frames)} frames"
    print_row(metric, f"{skytally_value:.0f} ms", "", f"{limit_ms:.0f} ms", skytally_value <= limit_ms)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run one short round")
    parser.add_argument("--check-labels", action="store_true", help="give the labels to `optimize`")
    options = parser.parse_args()
    setup.install_peers()
    with tempfile.TemporaryDirectory() as directory:
        temp_directory = Path(directory)
        broker = MosquittoBroker(temp_directory)
        broker.start()
        try:
            run_benchmarks(SkytallyRunner(temp_directory, broker), temp_directory, options)
        finally:
            broker.stop()


def run_benchmarks(skytally, temp_directory, options):
    quick = options.quick
    short_video, short_labels = setup.make_video(temp_directory / "once.mp4", 80)
    video, labels = (
        (short_video, short_labels) if quick else setup.make_video(temp_directory / "long-flight.mp4", 160)
    )
    mosaic, mosaic_labels = setup.make_video(temp_directory / "mosaic.mp4", 8, grid_size=2)
    exports = setup.export_openvino_models(short_video, temp_directory)

    def optimize_model(name, source, source_labels, *extra_options):
        label_options = ["--labels", source_labels] if options.check_labels else []
        model, transforms = skytally.optimize_model(f"{name}.onnx", source, *label_options, *extra_options)
        print(f"Transforms for {name}: {transforms}.", flush=True)
        return model

    model = optimize_model("1080p", short_video, short_labels)
    tiled_model = optimize_model("tiles", mosaic, mosaic_labels, *TILE_OPTIONS, "--frames", 3 if quick else 8)
    if not setup.BYTECODE_MARKER_PATH.exists():  # fills the bytecode cache
        for peer_model in (exports[0], setup.MODEL_PATH):
            run_peer("ultralytics", peer_model, mosaic)
        setup.BYTECODE_MARKER_PATH.touch()
    skytally.run(model, mosaic)
    print("\n| measure | Skytally | peer | target | |\n|---|---|---|---|---|")
    benchmark_tiling(skytally, tiled_model, setup.link_images(temp_directory / "4k", 3840, 2 if quick else 6))
    benchmark_video(skytally, model, video, labels, exports, 1 if quick else 3)
    benchmark_search_memory(skytally, "1080p, optimised", 200, model, video, labels)
    tile_options = [*TILE_OPTIONS, "--injection-fraction", 0.5]  # so that 8 frames include injections
    benchmark_search_memory(
        skytally, "4K in tiles, optimised", 300, tiled_model, mosaic, mosaic_labels, *tile_options
    )
    benchmark_starter_memory(skytally, short_video, short_labels, 40 if quick else 300)
    benchmark_overhead(skytally, model, video, labels)
    benchmark_live_latency(skytally, model, video, 10)


if __name__ == "__main__":
    main()
