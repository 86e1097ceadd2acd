"""ONNX models in and out."""

from briki.onnx._export import TrainingMode, export
from briki.onnx._model import OnnxModel, load_onnx
from briki.onnx._quantize import QuantizedModel, quantize

__all__ = ["OnnxModel", "QuantizedModel", "TrainingMode", "export", "load_onnx", "quantize"]
