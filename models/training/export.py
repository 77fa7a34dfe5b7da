"""Export a checkpoint's EMA weights as ONNX: python models/training/export.py CHECKPOINT starter.onnx"""

import argparse
from pathlib import Path

import onnx
import torch
from network import HeatmapNetwork
from train import Trainer

METADATA = {
    "description": "Skytally starter: thermal, for trying the product and not for searching. "
    "Trained on HIT-UAV (Suo et al. 2023, CC BY 4.0) and simulated frames.",
    "task": "detect",
    "names": {0: "person", 1: "vehicle"},
    "aliases": {"car": "vehicle", "othervehicle": "vehicle"},
    "imgsz": [512, 640],
    "stride": 32,
    "channels": 1,
}
LOGIT_SCALE = 3.0
"""With the focal loss, background cells score a few per cent, and a flight logs every score above 0.01.
Scaling the logits preserves their order, and removes about a thousand candidates per frame from the log."""


@torch.no_grad()
def scale_heatmap_logits(network: HeatmapNetwork) -> None:
    for head in (network.people, network.vehicles):
        head.weight[4:] *= LOGIT_SCALE
        head.bias[4:] *= LOGIT_SCALE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()

    trainer = Trainer()
    trainer.load_checkpoint(arguments.checkpoint)
    inference_model = trainer.build_inference_model()
    scale_heatmap_logits(inference_model.network)
    example_inputs = (torch.zeros(1, 1, *METADATA["imgsz"]),)
    # The tracing exporter folds batch norm, and writes no source paths into the file.
    io_names = {"input_names": ["images"], "output_names": ["output0"]}
    torch.onnx.export(
        inference_model, example_inputs, arguments.out, opset_version=17, dynamo=False, **io_names
    )
    model = onnx.load(arguments.out)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in METADATA.items()})
    onnx.save(model, arguments.out)


if __name__ == "__main__":
    main()
