"""Times networks exported from PyTorch beside ONNX Runtime: speed.py [THREADS [NETWORK...]]."""

import os
import statistics
import sys
import time

import briki
from tests.onnx.networks import SHAPES, build, draw, exported, onnx_runtime
from tests.support import tap

LAPS, LAP_SECONDS = 7, 0.1


def lap(run):
    time.sleep(0.1)  # the last contender's threads spin for a while
    run()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < LAP_SECONDS:
        run()
        calls += 1
    return (time.perf_counter() - began) / calls


def compare(name, data, threads):
    x, model, session = draw(*SHAPES[name]), briki.load_onnx(data), onnx_runtime(data, threads)
    compiled = briki.compile(model)
    contenders = {
        "compiled": lambda: compiled(briki.from_numpy(x)).numpy(),
        "eager": lambda: model(briki.from_numpy(x)).numpy(),
        "ONNX Runtime": lambda: session(x)[0],
    }
    for run in contenders.values():
        tap.close(run(), session(x)[0], 1e-4, name)
    laps = [[lap(run) for run in contenders.values()] for _ in range(LAPS)]
    times = dict(zip(contenders, map(statistics.median, zip(*laps))))
    cells = "  ".join(f"{contender} {1e3 * seconds:6.1f} ms" for contender, seconds in times.items())
    print(f"{name:16} {cells}  lead {times['ONNX Runtime'] / times['compiled']:.2f}", flush=True)


def main(threads=None, *names):
    briki.set_num_threads(threads := int(threads or len(os.sched_getaffinity(0))))
    for name in names or SHAPES:
        data = exported(build(name), SHAPES[name], dynamic=())
        with briki.no_grad():
            compare(name, data, threads)


if __name__ == "__main__":
    main(*sys.argv[1:])
