"""Run a model on OpenVINO's own runtime, behind the interface of an ONNX Runtime session.

OpenVINO is optional. Import this module only when its provider is selected: it adds about 100 MB.
"""

import queue
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# Importing OpenVINO sends an analytics event, unless this module cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

_ONNX_TYPE_NAMES = {
    "f32": "float",
    "f16": "float16",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
    "boolean": "bool",
}


class OpenVinoSession:
    """The model at `path`, compiled for `workers` concurrent runs on `threads` CPU threads each."""

    def __init__(self, path: Path, workers: int, threads: int) -> None:
        core = openvino.Core()
        model = core.read_model(path)
        metadata = model.get_rt_info("framework").astype(dict) if model.has_rt_info("framework") else {}
        self._metadata = {key: value.astype(str) for key, value in metadata.items()}
        self._inputs = [_describe_port(port) for port in model.inputs]
        self._outputs = [_describe_port(port) for port in model.outputs]
        properties = {
            "NUM_STREAMS": workers,
            "INFERENCE_NUM_THREADS": workers * threads,
            "ENABLE_CPU_PINNING": False,  # the decoder and the other threads share these cores
            "INFERENCE_PRECISION_HINT": "f32",  # the default, 16 bits on some processors, shifts the scores
        }
        self._compiled_model = core.compile_model(model, "CPU", properties)
        self._idle_requests: queue.Queue[Any] = queue.Queue()
        for _ in range(workers):
            self._idle_requests.put(self._compiled_model.create_infer_request())

    def get_modelmeta(self) -> SimpleNamespace:
        return SimpleNamespace(custom_metadata_map=self._metadata)

    def get_inputs(self) -> list[SimpleNamespace]:
        return self._inputs

    def get_outputs(self) -> list[SimpleNamespace]:
        return self._outputs

    def run(self, _output_names: None, feed: dict[str, Any], _run_options: object = None) -> list[Any]:
        """Return all outputs for `feed`. Thread-safe: it blocks while `workers` other runs are active."""
        request = self._idle_requests.get()
        try:
            request.start_async(feed)
            request.wait()
            return [tensor.data.copy() for tensor in request.output_tensors]
        finally:
            self._idle_requests.put(request)


def _describe_port(port: Any) -> SimpleNamespace:
    """Return the name, type and shape of `port` as ONNX Runtime reports them. A dynamic length is None."""
    type_name = port.get_element_type().get_type_name()
    return SimpleNamespace(
        name=port.get_any_name(),
        type=f"tensor({_ONNX_TYPE_NAMES.get(type_name, type_name)})",
        shape=[axis.get_length() if axis.is_static else None for axis in port.get_partial_shape()],
    )
