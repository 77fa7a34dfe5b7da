"""Optimize an ONNX detector for one camera and machine, and verify that it keeps its accuracy."""
