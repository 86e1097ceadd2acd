"""ONNX models in and out."""

from briki.onnx._export import TrainingMode, export
from briki.onnx._model import OnnxModel, load_onnx

__all__ = ["OnnxModel", "TrainingMode", "export", "load_onnx"]
