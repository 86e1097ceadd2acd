"""The onnx package's backend cases: each is a folder with a model, and numbered inputs and outputs."""

from pathlib import Path

from tests.onnx.programs import PROGRAMS
from tests.support import tap

FOLDERS = ("node", "pytorch-converted", "pytorch-operator", "simple")


def cases():
    data = Path(tap.peer("onnx").__file__).parent / "backend/test/data"
    if not (data / "node").is_dir():
        tap.skip("this build of onnx has no test data")
    return [case for folder in FOLDERS for case in sorted((data / folder).iterdir())]


def stored(folder, kind):
    """The messages of a data set's inputs or outputs."""
    onnx = tap.peer("onnx")
    graph = onnx.load(folder.parent / "model.onnx").graph
    weights = {tensor.name for tensor in graph.initializer}
    ports = graph.output if kind == "output" else [port for port in graph.input if port.name not in weights]
    kinds = {"sequence_type": onnx.SequenceProto, "optional_type": onnx.OptionalProto}
    return [
        kinds.get(port.type.WhichOneof("value"), onnx.TensorProto).FromString((folder / f"{kind}_{i}.pb").read_bytes())
        for i, port in enumerate(ports)
    ]


def fuzzing_seeds():
    """Inputs after the first become weights, so that mutations reach the sizes and axes in them."""
    for case in cases():
        model = tap.peer("onnx").load(case / "model.onnx")
        if not model.graph.initializer and all(port.type.HasField("tensor_type") for port in model.graph.input):
            for port, tensor in list(zip(model.graph.input, stored(case / "test_data_set_0", "input")))[1:]:
                tensor.name = port.name
                model.graph.initializer.append(tensor)
        if model.ByteSize() < 2000:
            yield model.SerializeToString()
    yield from (program.model().SerializeToString() for program in PROGRAMS.values())
