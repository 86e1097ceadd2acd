"""Faults that other libraries have shipped: loading, lifetimes, threads and fork."""

import gc
import platform
import queue
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import briki
from briki import nn
from tests.support import tap
from tests.support.device import run_python

TRAINING = """
import briki
model = briki.nn.Conv2d(3, 4, 3)
optimizer = briki.optim.SGD(model.parameters(), lr=0.1)
model(briki.ones(2, 3, 8, 8)).sum().backward()
optimizer.step()
"""


def test_the_cpu_works_silently_without_a_gpu():
    assert run_python(TRAINING, CUDA_VISIBLE_DEVICES="", BRIKI_DEVICE="cpu") == ""


def test_a_missing_gpu_says_what_is_missing():
    script = TRAINING + "try: model.to('cuda')\nexcept briki.Error as error: print(error, model.weight.device)"
    output = run_python(script, CUDA_VISIBLE_DEVICES="", BRIKI_DEVICE="cpu")
    assert any(word in output for word in ("libcuda", "libcudnn", "libbriki_cuda", "NO_DEVICE", "no GPU")), output
    assert output.endswith(" cpu\n"), output


def test_a_cpu_without_avx512():
    emulator = shutil.which("qemu-x86_64")
    if not emulator or platform.machine() != "x86_64":
        tap.skip("needs qemu-x86_64, from the package qemu-user")

    def train(isa):
        command = ["env", f"BRIKI_CPU_ISA={isa}", emulator, "-cpu", "Haswell", sys.executable, "-c", TRAINING]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    chosen, forced = train(""), train("avx512")
    assert chosen.returncode == 0, chosen.stderr
    assert forced.returncode == 1 and 'BRIKI_CPU_ISA is "avx512"' in forced.stderr, forced.stderr


def test_an_unknown_instruction_set():
    script = "import briki\ntry: briki.ones(3) + 1\nexcept briki.Error as error: print(error)"
    output = run_python(script, BRIKI_CPU_ISA="mmx")
    assert "BRIKI_CPU_ISA" in output and "mmx" in output, output


def test_shared_memory_outlives_its_owner():
    array, tensor = briki.ones(1000).numpy(), briki.from_numpy(np.ones(1000, np.float32))
    gc.collect()
    others = [(briki.zeros(1000), np.zeros(1000, np.float32)) for _ in range(100)]
    tap.equal(array, np.ones(1000))
    tap.equal(tensor, np.ones(1000))
    tap.equal(others[0][0], np.zeros(1000))


def test_a_child_computes_after_fork():
    script = """
        import os, signal, briki
        x, w = briki.randn(4, 16, 32, 32), briki.randn(16, 16, 3, 3)
        before = briki.nn.functional.conv2d(x, w).numpy()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int((briki.nn.functional.conv2d(x, w).numpy() != before).any()))
        print(os.wait()[1])
    """
    assert run_python(script, BRIKI_NUM_THREADS="2", PYTHONWARNINGS="ignore") == "0\n"


@tap.each({"eager": lambda model: model, "compiled": lambda model: briki.compile(model)})
def test_eight_threads_share_a_model(mode):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.MaxPool2d(2))
    model = model.to(tap.DEVICE).eval()
    batches = [briki.randn(2, 3, 12 + i % 2, 12, device=tap.DEVICE) for i in range(8)]
    alone, shared, to_free = [tap.as_array(model(x)) for x in batches], mode(model), queue.Queue()

    def infer(x, expected):
        for _ in range(20):
            with briki.no_grad():
                outputs = [shared(x)]
            tap.close(outputs[0], expected)
            to_free.put(outputs.pop())

    def free():
        while to_free.get() is not None:
            pass

    with ThreadPoolExecutor(9) as pool:
        pool.submit(free)
        try:
            list(pool.map(infer, batches, alone))
        finally:
            to_free.put(None)


def test_handles_may_outlive_the_interpreter():
    script = f"""
        import briki
        model = briki.nn.Linear(2, 2).to({tap.DEVICE!r})
        loss = model(briki.ones(2, device={tap.DEVICE!r})).sum()
        cycle = [model, loss, briki.optim.Adam(model.parameters()), briki.ones(3).numpy()]
        cycle.append(cycle)
    """
    assert run_python(script) == ""


def test_ctrl_c_stops_training():
    script = """
        import os, signal, threading, briki
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model, x = briki.nn.Conv2d(8, 8, 3), briki.ones(4, 8, 16, 16)
        try:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            for _ in range(1_000_000):
                model(x).sum().backward()
        except KeyboardInterrupt:
            print(list(model(x).shape))
    """
    assert run_python(script) == "[4, 8, 14, 14]\n"


KEYBOARD = """
import os, signal, sys, time
parent = os.getppid()
for delay in sys.stdin:
    time.sleep(float(delay))
    if os.getppid() == parent:
        os.kill(parent, signal.SIGINT)
"""

INTERRUPTED = {
    "eager": "step(x)",
    "compiled": "compiled(x)",
    "capturing": "briki.compile(step)(x)",
    "a user's gradient": "assert briki.autograd.grad(Twice.apply(model.bias).sum(), model.bias)[0][0] == 2",
}


@tap.each(INTERRUPTED)
def test_no_interrupt_is_lost_or_does_harm(statement):
    script = f"""
        import random, signal, subprocess, sys, time, briki
        signal.signal(signal.SIGINT, signal.default_int_handler)
        keyboard = subprocess.Popen([sys.executable, "-Sc", {KEYBOARD!r}], stdin=subprocess.PIPE, bufsize=0)
        model, x = briki.nn.Linear(4, 4).to({tap.DEVICE!r}), briki.ones(4, device={tap.DEVICE!r})
        optimizer = briki.optim.SGD(model.parameters(), lr=1e-6)

        def step(x):
            optimizer.zero_grad()
            loss = (model(x) * 2 + 1).relu().sum()
            loss.backward()
            optimizer.step()
            return loss.detach()

        class Twice(briki.autograd.Function):
            forward = backward = staticmethod(lambda context, x: 2 * x)

        compiled = briki.compile(step)
        for _ in range(3):
            {statement}
        for _ in range(300):
            try:
                deadline = time.monotonic() + 20
                keyboard.stdin.write(b"%f\\n" % random.uniform(0, 2e-3))
                while time.monotonic() < deadline:
                    {statement}
                raise SystemExit("an interrupt was lost")
            except KeyboardInterrupt:
                assert abs(model(x).sum().item() - (model.weight.sum() + model.bias.sum()).item()) < 1e-4
                briki.set_grad_enabled(True)  # a `with` statement cannot be made safe from interrupts
        keyboard.communicate()
    """
    assert run_python(script) == ""


def test_daemon_threads_may_be_computing_at_exit():
    script = """
        import queue, threading, briki
        model, started = briki.nn.Conv2d(16, 16, 3), queue.Queue()

        def infer(model):
            while True:
                started.put(model(briki.ones(2, 16, 32, 32)).shape)

        for each in (model, briki.compile(model)):
            threading.Thread(target=infer, args=[each], daemon=True).start()
        for _ in range(20):
            started.get()
    """
    assert run_python(script) == ""


if __name__ == "__main__":
    tap.main()
