"""A job's network as an ONNX file, by PyTorch's exporter and ONNX Runtime's quantiser, so that Briki has no say."""

import importlib
import logging
import zlib
from pathlib import Path

from tests.bench.jobs import build_model, draw_input, list_layers


def export(job, path):
    torch = importlib.import_module("torch")
    example = (torch.tensor(draw_input(job)),)
    torch.onnx.export(build_model(torch, job), example, path, input_names=["x"], opset_version=20, dynamo=False)


def quantize(job, source, path):
    tools = importlib.import_module("onnxruntime.quantization")
    logging.disable(logging.WARNING)
    batches, prepared = iter([{"x": draw_input(job)}]), path.with_suffix(".prepared.onnx")

    class Samples(tools.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    tools.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    tools.quantize_static(prepared, path, Samples(), per_channel=True, activation_type=tools.QuantType.QUInt8)


class Workshop:
    """What a worker holds that does PyTorch's part of the preparations."""

    layers = staticmethod(list_layers)

    def file(self, job, folder):
        """Jobs that differ only in precision or threads share one export."""
        plain = Path(folder, f"{job.network} {zlib.crc32(repr((job.layer, job.input_shape())).encode())}.onnx")
        if not plain.exists():
            export(job, plain)
        if job.precision != "int8":
            return str(plain)
        quantize(job, plain, small := plain.with_suffix(".int8.onnx"))
        return str(small)
