"""Prepare the inputs of speed.py: the peer packages, their models, and the videos and images."""

import json
import os
import subprocess
import sys
from pathlib import Path

from skytally.detector.detector import Detector
from skytally.detector.settings import DetectorSettings
from skytally.optimize.float_graph import load_float_graph
from skytally.optimize.input_transforms import resize_graph_input

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
MODEL_PATH = DATA_DIRECTORY / "models" / "yolov8n.onnx"
SEA_DIRECTORY, THERMAL_DIRECTORY = DATA_DIRECTORY / "seadronessee", DATA_DIRECTORY / "hit-uav"
TERRAIN_PATH = DATA_DIRECTORY / "terrain" / "N44W072.hgt"
PEER_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "skytally" / "peers"
OFFLINE_ENVIRONMENT = {
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_CONFIG_DIR": str(PEER_DIRECTORY),
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
# Skytally and the peers start from compiled bytecode, as after `pip install`, whatever the shell sets.
ENVIRONMENT = os.environ | {
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(PEER_DIRECTORY / "bytecode"),
}
BYTECODE_MARKER_PATH = PEER_DIRECTORY / "bytecode" / "warm"
PIP_ARGUMENTS = (
    ["torch==2.14.1", "torchvision==0.29.1"],
    ["ultralytics==8.4.190", "sahi==0.12.8", "onnxruntime", "onnx"],
    ["scikit-learn", "scipy", "pydot", "rich", "safetensors", "psutil"],
    ["--no-deps", "openvino==2026.5.1", "nncf==3.5.0"],  # omits openvino-telemetry
)


def build_peer_command(*arguments):
    """Return the command line that runs speed_peers.py offline with `arguments`."""
    variables = [f"{name}={value}" for name, value in OFFLINE_ENVIRONMENT.items()]
    return [
        "env",
        *variables,
        PEER_DIRECTORY / "bin" / "python",
        Path(__file__).with_name("speed_peers.py"),
        *arguments,
    ]


def install_peers():
    """Install the peers once, outside the checkout: they use 6 GB, and Ultralytics is under the AGPL."""
    marker_path = PEER_DIRECTORY / "installed.json"
    if marker_path.exists() and marker_path.read_text() == json.dumps(PIP_ARGUMENTS):
        return
    print(f"Installing the peers in {PEER_DIRECTORY}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", PEER_DIRECTORY], check=True)
    for packages in PIP_ARGUMENTS:
        subprocess.run(
            [PEER_DIRECTORY / "bin" / "pip", "install", "-q", *packages], check=True, stdout=sys.stderr
        )
    marker_path.write_text(json.dumps(PIP_ARGUMENTS))


def export_openvino_models(video, temp_directory):
    """Return the int8 exports at 640×640 and at the camera's aspect ratio, creating them if necessary."""
    square, shaped = PEER_DIRECTORY / "square_openvino_model", PEER_DIRECTORY / "shaped_openvino_model"
    if not (shaped / "metadata.yaml").exists():
        session = Detector(DetectorSettings(model=str(MODEL_PATH))).session
        graph = resize_graph_input(load_float_graph(session, 640, 640, require_lossless=True), 384, 640)
        (temp_directory / "shaped.onnx").write_bytes(graph.to_model(session.metadata).SerializeToString())
        for model, output_directory in ((MODEL_PATH, square), (temp_directory / "shaped.onnx", shaped)):
            subprocess.run(
                build_peer_command("export", model, video, output_directory), check=True, stdout=sys.stderr
            )
    return square, shaped


def read_sea_images(width):
    """Return the COCO image entries that have `width`, sorted by ID, and the complete label file."""
    labels = json.loads((SEA_DIRECTORY / "instances.json").read_text())
    return sorted(
        (image for image in labels["images"] if image["width"] == width), key=lambda image: image["id"]
    ), labels


def make_video(path, frame_count, grid_size=1):
    """Encode the 1080p sea images as `frame_count` frames of H.264. Return the video and label paths.

    Each frame is a mosaic of `grid_size` × `grid_size` images, so 2 gives 4K. The images repeat if necessary.
    """
    images, labels = read_sea_images(1920)
    cell_count = grid_size**2
    selected = [images[index % len(images)] for index in range(frame_count * cell_count)]
    concat_path = path.with_suffix(".txt")
    concat_path.write_text(
        "".join(f"file '{SEA_DIRECTORY / 'images' / image['file_name']}'\n" for image in selected)
    )
    input_options = ["-r", str(30 * cell_count), "-f", "concat", "-safe", "0", "-i", concat_path]
    encode_video([*input_options, "-vf", f"tile={grid_size}x{grid_size}"], path, 12 * cell_count)
    frames = [
        {"id": number, "file_name": f"{number}.jpg", "width": 1920 * grid_size, "height": 1080 * grid_size}
        for number in range(1, frame_count + 1)
    ]
    boxes = []
    for index, image in enumerate(selected):
        row, column = divmod(index % cell_count, grid_size)
        for box in (box for box in labels["annotations"] if box["image_id"] == image["id"]):
            left, top, width, height = box["bbox"]
            bbox = [left + 1920 * column, top + 1080 * row, width, height]
            boxes.append(box | {"id": len(boxes) + 1, "image_id": index // cell_count + 1, "bbox": bbox})
    path.with_suffix(".json").write_text(json.dumps(labels | {"images": frames, "annotations": boxes}))
    return path, path.with_suffix(".json")


def write_subtitles(path, frame_count):
    """Write the DJI subtitles of a flight north at 15 m/s, over the slopes of TERRAIN_PATH. Return `path`."""

    def format_time(index):
        return f"00:00:{index / 30:06.3f}".replace(".", ",")

    path.write_text(
        "".join(
            f"{index + 1}\n{format_time(index)} --> {format_time(index + 1)}\n"
            f"[focal_len: 24.00] [latitude: {44.26 + index * 4.5e-6:.6f}] [longitude: -71.290000] "
            "[rel_alt: 100.000 abs_alt: 1500.000] [gb_yaw: 0.0 gb_pitch: -70.0 gb_roll: 0.0]\n\n"
            for index in range(frame_count)
        )
    )
    return path


def encode_video(input_options, path, max_mbit_per_s=12):
    """Encode to `path` like a drone's camera: no B-frames, and at most `max_mbit_per_s`."""
    codec_options = ["-c:v", "libx264", "-preset", "superfast", "-bf", "0", "-g", "30", "-pix_fmt", "yuv420p"]
    rate_options = ["-maxrate", f"{max_mbit_per_s}M", "-bufsize", f"{max_mbit_per_s}M"]
    subprocess.run(["ffmpeg", "-v", "error", *input_options, *codec_options, *rate_options, path], check=True)


def link_images(directory, width, max_count):
    """Create and return `directory`, with symlinks to at most `max_count` sea images that have `width`."""
    directory.mkdir()
    for image in read_sea_images(width)[0][:max_count]:
        (directory / image["file_name"]).symlink_to(SEA_DIRECTORY / "images" / image["file_name"])
    return directory
