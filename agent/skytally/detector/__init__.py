"""ONNX detectors: convert an image to candidate detections in image coordinates."""
