"""Whole Julia programs: the manual's examples, LeNet, a job under mpirun, and files that pass to and from PyTorch."""

import argparse
import gzip
import json
import re
import struct
import tempfile
from pathlib import Path

import numpy as np

import briki
from tests.distributed.launch import mpirun
from tests.docs.test_examples import PAGES, blocks
from tests.onnx.size_programs import check_program, programs
from tests.support import julia, tap
from tests.support.table import SEEDS

HERE = Path(__file__).parent
FASHION = Path("/usr/share/datasets/fashion-mnist")


@tap.each({page.name: page for page in PAGES if blocks(page, "julia")})
def test_examples_in(page):
    script = ""
    for line, code in blocks(page, "julia"):
        script += "\n" * (line - script.count("\n")) + code  # so that an error gives the page's line numbers
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, page.name).write_text(script)
        julia.run(julia.command(page.name), folder)


def write_start_of(source, target, count):
    data = gzip.decompress(source.read_bytes())
    start, (total,) = 4 + 4 * data[3], struct.unpack_from(">I", data, 4)
    kept = data[:4] + struct.pack(">I", count) + data[8 : start + (len(data) - start) // total * count]
    target.write_bytes(gzip.compress(kept, 1))


def test_lenet_learns_from_a_part_of_the_data():
    if not FASHION.is_dir():
        tap.skip("dataset-fashion-mnist is not installed")
    with tempfile.TemporaryDirectory() as folder:
        for path in FASHION.glob("*.gz"):
            write_start_of(path, Path(folder, path.name), 3000)
        output = julia.run(julia.command(julia.ROOT / "julia/examples/lenet.jl", folder, 2))
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 70, output


def test_two_ranks_equal_one_process_on_the_joined_batch():
    crowded = tap.DEVICE.startswith("cuda") and briki.cuda.device_count() < 2
    status, output = mpirun(2, *julia.command(HERE / "ranks.jl", "cpu" if crowded else tap.DEVICE))
    assert (status, output.count("passed")) == (0, 2), output[-3000:]


def test_a_step_and_its_files_agree_with_pytorch():
    torch, onnxruntime = tap.peer("torch"), tap.peer("onnxruntime")
    files, nn = tap.peer("safetensors.torch"), torch.nn
    torch.manual_seed(0)
    features = (
        nn.Conv2d(2, 4, (2, 3), stride=(1, 2), padding=(0, 1)),
        nn.ReLU(),
        nn.BatchNorm2d(4),
        nn.MaxPool2d((2, 1)),
    )
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(60, 3)).double()
    x, labels = torch.randn(6, 2, 7, 9, dtype=torch.float64), torch.randint(3, (6,))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save({"model": model.state_dict(), "x": x, "labels": labels}, folder / "given.pth")
        julia.run(julia.command(HERE / "exchange.jl"), folder)
        found = files.load_file(folder / "found.safetensors")
        exported = onnxruntime.InferenceSession(folder / "model.onnx")
    optimizer, loss = torch.optim.SGD(model.parameters(), 0.1), nn.functional.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    expected = {"loss": loss, "flat": nn.utils.parameters_to_vector(model.parameters())}
    expected |= {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    assert found.keys() == expected.keys(), list(found)
    for name, tensor in expected.items():
        tap.close(found[name], tensor, 1e-11, name)
    tap.close(exported.run(None, {"input": np.float32(x[:4].numpy())})[0], model.eval()(x[:4]), 2e-5)


def test_julia_resumes_from_a_checkpoint_of_python():
    model = briki.nn.Sequential(briki.nn.Linear(3, 2)).double()
    optimizer, x = briki.optim.Adam(model.parameters(), 0.1, (0.5, 0.8)), briki.randn(4, 3, dtype=briki.float64)
    history = [{"loss": 0.5, "best": True, "note": None}, (1, "é")]

    def step():
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    step()
    with tempfile.TemporaryDirectory() as name:
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        briki.save({**states, "x": x, "epoch": 1, "history": history}, Path(name, "python.safetensors"))
        julia.run(julia.command(HERE / "resume.jl"), name)
        found = briki.load(Path(name, "julia.safetensors"))
    step()
    assert found["epoch"] == 2 and found["history"] == history
    for key, tensor in model.state_dict().items():
        tap.close(found["model"][key], tensor, 1e-7, key)


def test_random_size_arithmetic_agrees_with_onnx_runtime():
    tap.peer("onnxruntime")
    script = "using Briki\n"
    for program in programs(SEEDS):
        example = f'Tensor(zeros(Float32, {program.example[::-1]}); device = "{tap.DEVICE}")'
        axes = '(; input = (1 => "w", 2 => "h"))'
        script += f'Briki.save_onnx("{program.seed}.onnx", {program.julia}, {example}; dynamic = {axes})\n'
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "models.jl").write_text(script)
        julia.run(julia.command("models.jl"), folder)
        for program in programs(SEEDS):
            check_program(program, Path(folder, f"{program.seed}.onnx").read_bytes())


def test_checkpoints_as_pytorch_users_publish_them_open():
    torch = tap.peer("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2)).double()
    weights, x = model.state_dict(), torch.tensor([1.0, -2.0, 3.0], dtype=torch.float64)
    foreign = {"version": torch.__version__, "options": argparse.Namespace(root=Path("data")), "loss": torch.nn.L1Loss}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save(weights, folder / "zip.pth")
        torch.save(weights, folder / "legacy.pth", _use_new_zipfile_serialization=False)
        torch.save(model, folder / "module.pt")
        torch.save({"state_dict": weights, "epoch": 7, **foreign}, folder / "run.ckpt")
        for key, tensor in weights.items():
            torch.save({key: tensor}, folder / f"{key}.bin")
        (folder / "index.json").write_text(json.dumps({"weight_map": {key: f"{key}.bin" for key in weights}}))
        lines = julia.run(julia.command(HERE / "published.jl"), folder).splitlines()
    tap.close(np.array([json.loads(line) for line in lines[:-1]]), model(x).detach().repeat(5, 1), 1e-12)
    assert lines[-1] == "7", lines


if __name__ == "__main__":
    tap.main()
