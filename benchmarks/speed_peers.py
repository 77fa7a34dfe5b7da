"""Run one peer job for speed.py: speed_peers.py JOB ARGUMENTS...

This script runs offline in the peers' virtual environment, and does not import Skytally. Each job prints one
JSON object as its last line.
"""

import ast
import json
import sys
import time
from pathlib import Path

THRESHOLD = 0.25
CLASSES = {0: "person", 8: "boat"}


def run_ultralytics(model, video):
    from ultralytics import YOLO

    timestamps_s = []
    size_options = {"imgsz": (384, 640)} if "shaped" in model else {}
    detector = YOLO(model, task="detect")
    for _ in detector.predict(
        video, stream=True, conf=THRESHOLD, classes=[*CLASSES], verbose=False, **size_options
    ):
        timestamps_s.append(time.monotonic())
    return {"timestamps_s": timestamps_s}


def run_sahi(model, directory, tile_px, overlap):
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    detector = AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=model, confidence_threshold=THRESHOLD, device="cpu", task="detect"
    )
    tile_options = {"slice_height": int(tile_px), "slice_width": int(tile_px)}
    tile_options |= {"overlap_height_ratio": float(overlap), "overlap_width_ratio": float(overlap)}
    image_paths = sorted(Path(directory).iterdir())
    # Warm-up run, which is not timed.
    get_sliced_prediction(str(image_paths[0]), detector, slice_height=4096, slice_width=4096, verbose=0)
    timestamps_s, candidates = [time.monotonic()], []
    for path in image_paths:
        result = get_sliced_prediction(str(path), detector, verbose=0, **tile_options)
        timestamps_s.append(time.monotonic())
        candidates.append(
            [
                [
                    [*CLASSES].index(prediction.category.id),
                    float(prediction.score.value),
                    *map(float, prediction.bbox.to_xyxy()),
                ]
                for prediction in result.object_prediction_list
                if prediction.category.id in CLASSES
            ]
        )
    return {"timestamps_s": timestamps_s, "candidates": candidates}


def export_openvino(model, video, output_directory):
    """Export `model` to OpenVINO int8 as Ultralytics does: NNCF's mixed preset, with float box decoding.

    Ultralytics' own exporter requires the training checkpoint, which a user with an ONNX file does not have.
    """
    import cv2
    import nncf
    import numpy as np
    import onnx
    import openvino
    import yaml
    from ultralytics.data.augment import LetterBox

    metadata = {entry.key: entry.value for entry in onnx.load(model).metadata_props}
    network = openvino.convert_model(model)
    input_size = [dimension.get_length() for dimension in network.input().get_partial_shape()][2:]
    frames, capture = [], cv2.VideoCapture(video)
    while (frame := capture.read()[1]) is not None:
        frames.append(
            LetterBox(input_size)(image=frame)[..., ::-1].transpose(2, 0, 1)[None].astype(np.float32) / 255
        )
    head_patterns = [f"/model.22/{name}.*" for name in ("Add", "Sub", "Mul", "Div", "dfl", "Sigmoid")]
    quantised = nncf.quantize(
        network,
        nncf.Dataset(frames[::3]),
        preset=nncf.QuantizationPreset.MIXED,
        ignored_scope=nncf.IgnoredScope(patterns=head_patterns, types=["Sigmoid"], validate=False),
    )
    openvino.save_model(quantised, Path(output_directory, "model.xml"))
    export_metadata = {"task": "detect", "stride": 32, "batch": 1, "imgsz": input_size}
    Path(output_directory, "metadata.yaml").write_text(
        yaml.safe_dump(export_metadata | {"names": ast.literal_eval(metadata["names"])})
    )
    return {}


JOBS = {"ultralytics": run_ultralytics, "sahi": run_sahi, "export": export_openvino}
print(json.dumps(JOBS[sys.argv[1]](*sys.argv[2:])))
