"""`python -m briki bench`."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import briki
from briki import nn
from briki._bench import checks, profile
from briki._bench.inputs import make_batches
from briki._bench.timing import Runner, Worker
from tests.onnx.graphs import parsed
from tests.support import tap

FOLDER = Path((_folder := tempfile.TemporaryDirectory(" with spaces")).name)

# Stands in for ONNX Runtime, and spoils the outputs `ys` of the file at `path` with one statement.
FAKE_PEER = """
import os, signal, time, types
import briki
__version__, disable_telemetry_events = "0.0", lambda: None
SessionOptions = lambda: types.SimpleNamespace(add_free_dimension_override_by_name=lambda *_: None)

def InferenceSession(path, *_):
    def run(_, inputs, model=briki.load_onnx(path)):
        ys = [model(*map(briki.tensor, inputs.values())).detach().numpy()]
        {fault}
        return ys
    return types.SimpleNamespace(run=run)
"""


def classifier():
    if not (path := FOLDER / "my model.onnx").exists():
        briki.manual_seed(0)
        features = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        model, axes = nn.Sequential(*features, nn.Linear(16, 10)), {"image": {0: "batch", 2: "height", 3: "width"}}
        briki.onnx.export(model, briki.ones(1, 3, 8, 8), path, input_names=["image"], dynamic_axes=axes)
    return path


def saved(text, **weights):
    """With its weights in a file of their own."""
    path = Path(tempfile.mkdtemp(dir=FOLDER), "model.onnx")
    tap.peer("onnx").save(parsed(text, **weights), path, save_as_external_data=True, size_threshold=64)
    return path


def bench(*arguments, status=0, fault=None):
    variables = dict(os.environ)
    if fault:
        folder = tempfile.mkdtemp(dir=FOLDER)
        Path(folder, "onnxruntime.py").write_text(FAKE_PEER.format(fault=fault))
        variables["PYTHONPATH"] = os.pathsep.join([folder, *sys.path])
        arguments += ("--peers", "onnxruntime")
    line = [sys.executable, "-m", "briki", "bench", *map(str, arguments), "--seconds", "0.005"]
    done = subprocess.run(line, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    assert done.returncode == status and "Traceback" not in done.stdout, f"status {done.returncode}: {done.stdout}"
    return done.stdout


def verdicts(printed):
    rows = re.findall(r"^(\w+) +(Briki|ONNX Runtime|OpenVINO) \d.*  (\w[\w ]*)$", printed, re.MULTILINE)
    return {(precision, engine): verdict for precision, engine, verdict in rows}


def test_every_precision_beside_the_peers_that_are_installed():
    printed = bench(classifier(), "--shape", "image=2,3,16,20", "--device", tap.DEVICE)
    on_cpu = tap.DEVICE == "cpu"
    rows = {(each, "Briki") for each in (("f32", "bf16", "int8") if on_cpu else ("f32", "tf32", "bf16", "f16"))}
    if on_cpu and importlib.util.find_spec("onnxruntime"):
        rows |= {("f32", "ONNX Runtime"), ("int8", "ONNX Runtime")}
    found = verdicts(printed)
    assert all(found.get(row) == "ok" for row in rows), printed
    assert "float32 [2, 3, 16, 20]" in printed and "[16, 3, 3, 3]" in printed, printed


def test_several_inputs_integers_samples_and_external_data():
    text = """(int64[batch, length] ids, float[batch, length, 1] mask) => (int64[batch, length] best, bool[?, ?, 8] on)
        {x = Gather(table, ids) y = Mul(x, mask) best = ArgMax<axis=2, keepdims=0>(y) on = Greater(y, mask)}"""
    random = np.random.default_rng(0)
    path = saved(text, table=random.standard_normal((50, 8), np.float32))
    np.savez(FOLDER / "my samples.npz", ids=random.integers(50, size=(6, 5)), mask=np.ones((6, 5, 1)))
    printed = bench(path, "--samples", FOLDER / "my samples.npz", "--shape", "batch=2", "--precision", "f32,int8")
    assert "ids: int64 [2, 5]" in printed and "not timed" in printed, printed
    assert set(verdicts(printed).values()) == {"ok"}, printed


def test_a_quantised_file_runs_as_it_is():
    small = briki.quantize(classifier(), briki.rand(2, 3, 8, 8))
    briki.onnx.export(small, briki.ones(1, 3, 8, 8), FOLDER / "small.onnx")
    printed = bench(FOLDER / "small.onnx", "--peers", "", "--kernels")
    assert verdicts(printed) == {("int8", "Briki"): "ok"} and "conv_integer" in printed, printed


def test_random_outputs_are_not_called_right_or_wrong():
    path = saved("(float[4] x) => (float[4] y) {y = RandomUniformLike(x)}")
    assert verdicts(bench(path, "--precision", "f32", "--peers", "")) == {("f32", "Briki"): "not checked"}


def test_a_wrong_output_of_ours_is_loud_and_earns_no_lead():
    printed = bench(classifier(), "--precision", "f32", fault="ys[0][0, 0] += 0.1", status=1)
    assert "WRONG OUTPUT: Briki in f32" in printed and not re.search(r"\dx ", printed), printed


def test_a_wrong_output_of_a_peer_is_told_apart():
    printed = bench(classifier(), "--precision", "int8", fault="ys[0] *= 1 + path.endswith('int8.onnx')", status=3)
    assert verdicts(printed) == {("int8", "Briki"): "ok", ("int8", "ONNX Runtime"): "WRONG"}, printed


@tap.each(
    {
        "crash": ("if path.endswith('int8.onnx'): os.kill(os.getpid(), signal.SIGKILL)", "crashed: Killed", 120),
        "error": ("raise ValueError('no such kernel')", "failed: no such kernel", 120),
        "hang": ("time.sleep(60)", "gave no answer in 0.5 s", 0.5),
    }
)
def test_a_failing_peer_is_survived(case):
    fault, message, timeout = case
    printed = bench(classifier(), "--precision", "int8", "--timeout", timeout, fault=fault)
    assert f"ONNX Runtime {message}" in printed and verdicts(printed) == {("int8", "Briki"): "ok"}, printed


def test_what_cannot_run_names_the_cause():
    assert "No such file" in bench(FOLDER / "missing.onnx", status=1)
    assert "not a positive number" in bench(classifier(), "--threads", "0", status=2)
    assert "--shape or --samples" in bench(classifier(), "--shape", "height=1", "--peers", "", status=1)
    assert "Det" in bench(saved("(float[2, 2] x) => (float y) {y = Det(x)}"), status=1)


def test_open_axes_get_usual_sizes_and_agree_by_name():
    ports = [
        {"name": "image", "dtype": briki.uint8, "shape": ["batch", 3, None, "width"]},
        {"name": "mask", "dtype": briki.bool, "shape": ["batch", "width"]},
    ]

    def shapes(**asked):
        return [x.shape for x in make_batches(ports, None, asked)[0].values()]

    assert shapes() == [(1, 3, 224, 224), (1, 224)]
    assert shapes(mask=(4, 9)) == shapes(batch=(4,), width=(9,)) == [(4, 3, 224, 9), (4, 9)]
    with tap.raises(briki.Error, "image", "takes"):
        shapes(image=(1, 4, 8, 8))
    with tap.raises(briki.Error, "size", "batch", "mask"):
        shapes(size=(1,))


def test_differences():
    def difference(got, expected):
        return checks.difference(np.array(got), np.array(expected))

    assert difference([3.0, 4.5, np.nan, -np.inf], [3.0, 4.0, np.nan, -np.inf]) == 0.1
    assert difference([1, 2, 3, 9], [1, 2, 3, 4]) == 0.25
    assert difference([np.nan], [1.0]) == difference([1.0], [np.nan]) == difference([1.0], [1.0, 1.0]) == np.inf
    assert checks.verdicts({"a": 0.3, "b": 0.2}, 0.1, is_narrowed=True) == {"a": "INEXACT", "b": "INEXACT"}
    assert checks.verdicts({"a": 0.3, "b": 0.05}, 0.1, is_narrowed=True) == {"a": "WRONG", "b": "ok"}


def test_the_profile_reads_every_kernel_of_a_plan():
    model = briki.compile(briki.load_onnx(classifier()))
    with briki.no_grad():
        for _ in range(3):
            model(briki.ones(1, 3, 16, 16))
    count, total = re.search(r"each call: (\d+) kernels, ([\d.]+) ms", explanation := model.explain()).groups()
    kernels = profile.kernels_of(explanation)
    assert len(kernels) == int(count) and abs(1e3 * sum(each.seconds for each in kernels) - float(total)) < 2e-3


class Spinner(Runner):
    def step(self):
        def spin(until):
            while time.process_time() < until:
                pass

        self.thread = threading.Thread(target=spin, args=[time.process_time() + 0.1])
        self.thread.start()

    def is_spinning(self):
        return self.thread.is_alive()


def test_a_worker_answers_only_once_its_threads_rest():
    with Worker("spinner") as worker:
        worker.hold(Spinner)
        worker.call("step")
        assert not worker.call("is_spinning")


if __name__ == "__main__":
    tap.main()
