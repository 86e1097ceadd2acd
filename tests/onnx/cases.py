"""The onnx package's backend cases: each is a folder with a model, and numbered inputs and outputs."""

from pathlib import Path

from tests.support import tap

FOLDERS = ("node", "pytorch-converted", "pytorch-operator", "simple")


def cases():
    data = Path(tap.peer("onnx").__file__).parent / "backend/test/data"
    return [case for folder in FOLDERS for case in sorted((data / folder).iterdir())]


def numbered(folder, kind):
    count = len(list(folder.glob(f"{kind}_*.pb")))
    return [tap.peer("onnx").load_tensor(folder / f"{kind}_{i}.pb") for i in range(count)]


def fuzzing_seeds():
    """Inputs after the first become weights, so that mutations reach the sizes and axes in them."""
    for case in cases():
        model = tap.peer("onnx").load(case / "model.onnx")
        if not model.graph.initializer and all(port.type.HasField("tensor_type") for port in model.graph.input):
            for port, tensor in list(zip(model.graph.input, numbered(case / "test_data_set_0", "input")))[1:]:
                tensor.name = port.name
                model.graph.initializer.append(tensor)
        if model.ByteSize() < 2000:
            yield model.SerializeToString()
