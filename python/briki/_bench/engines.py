"""Runs an ONNX file in Briki, ONNX Runtime or OpenVINO, each set up as its makers advise for the least latency."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import briki
from briki._bench.timing import Runner
from briki._host import read

Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Task:
    path: str
    inputs: dict[str, np.ndarray]
    precision: str  # int8 is the file's own doing, and leaves the rest in f32
    device: str
    threads: int
    axes: dict[str, int] = field(default_factory=dict)  # the sizes that the inputs give to named axes


def _leaves(value: Any) -> list[Any]:
    """The tensors in outputs, some of which may be sequences or empty optionals."""
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in _leaves(item)]
    return [] if value is None else [value]


class Engine(Runner):
    """On the CPU, a step goes from NumPy arrays to NumPy arrays."""

    title = module = ""

    @classmethod
    def is_installed(cls) -> bool:
        return importlib.util.find_spec(cls.module) is not None

    @classmethod
    def library(cls) -> Any:
        return importlib.import_module(cls.module)

    @classmethod
    def version(cls) -> str:
        return str(cls.library().__version__).partition("-")[0]

    @staticmethod
    def runs(device: str, precision: str) -> bool:
        return device == "cpu"

    def __init__(self, task: Task) -> None:
        raise NotImplementedError

    def outputs(self) -> Arrays:
        return [np.array(each) for each in _leaves(self.step())]


class Briki(Engine):
    title, module = "Briki", "briki"

    @staticmethod
    def runs(device: str, precision: str) -> bool:
        return True

    def __init__(self, task: Task) -> None:
        briki.set_num_threads(task.threads)
        briki.allow_tf32(task.precision not in ("f32", "int8"))
        model, half = briki.load_onnx(task.path, task.device), {"bf16": briki.bfloat16, "f16": briki.float16}
        ports = [port for port in model.inputs if port["name"] in task.inputs]
        narrow, kind = half.get(task.precision), briki.device(task.device).type

        def infer(*inputs: briki.Tensor) -> list[briki.Tensor]:
            named = {port["name"]: x.to(port["dtype"]) for port, x in zip(ports, inputs)}
            with briki.no_grad(), briki.autocast(kind, dtype=narrow, enabled=narrow is not None):
                results = _leaves(model(*[named.get(port["name"]) for port in model.inputs]))
                return [x.float() if x.dtype in (briki.bfloat16, narrow) else x.detach() for x in results]

        self._infer, self._device = self._prepared(infer), task.device
        self._arrays = [task.inputs[port["name"]] for port in ports]
        self._on_device = None if kind == "cpu" else [briki.tensor(x, device=task.device) for x in self._arrays]

    def _prepared(self, infer: Any) -> Any:
        return briki.compile(infer)

    def step(self) -> Any:
        if self._on_device is not None:
            return self._infer(*self._on_device)
        return [x.numpy() for x in self._infer(*map(briki.from_numpy, self._arrays))]

    def wait(self) -> None:
        briki.cuda.synchronize(self._device)

    def outputs(self) -> Arrays:
        return super().outputs() if self._on_device is None else [read(x) for x in self.step()]

    def explain(self) -> str:
        return str(self._infer.explain())


class PlainBriki(Briki):
    """One node at a time, with neither fusion nor Winograd: the judge of outputs where there is no peer."""

    title = "Briki, not compiled"

    def _prepared(self, infer: Any) -> Any:
        briki.backends.cpu.winograd = False  # type: ignore[misc]  # mypy does not see that it is a property
        return infer


class OnnxRuntime(Engine):
    title, module = "ONNX Runtime", "onnxruntime"

    @staticmethod
    def runs(device: str, precision: str) -> bool:
        return device == "cpu" and precision in ("f32", "int8")

    def __init__(self, task: Task) -> None:
        onnxruntime = self.library()
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = task.threads, 4  # errors come as exceptions
        for axis, size in task.axes.items():  # lets it fold the arithmetic of shapes
            options.add_free_dimension_override_by_name(axis, size)
        self._session = onnxruntime.InferenceSession(task.path, options, ["CPUExecutionProvider"])
        self._inputs = task.inputs

    def step(self) -> Any:
        return self._session.run(None, self._inputs)


class OpenVino(Engine):
    title, module = "OpenVINO", "openvino"

    @classmethod
    def library(cls) -> Any:
        # Its model converter is optional, and reports each import to its makers.
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
        return super().library()

    def __init__(self, task: Task) -> None:
        core = self.library().Core()
        model = core.read_model(task.path)
        if any(port.partial_shape.is_dynamic for port in model.inputs):
            model.reshape({name: list(x.shape) for name, x in task.inputs.items()})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": task.threads,
            "INFERENCE_PRECISION_HINT": "bf16" if task.precision == "bf16" else "f32",
        }
        self._request, self._inputs = core.compile_model(model, "CPU", settings).create_infer_request(), task.inputs

    def step(self) -> Any:
        return self._request.infer(self._inputs, share_inputs=True, share_outputs=True).to_tuple()


PEERS: dict[str, type[Engine]] = {"onnxruntime": OnnxRuntime, "openvino": OpenVino}
