"""Times Briki beside PyTorch and ONNX Runtime, on the same networks, weights and inputs.

    ./dev bench                                  every network, training and inference
    ./dev bench resnet50 unet:infer              some of them
    ./dev bench lenet:train --layers             each convolution and dense layer alone
    ./dev bench --device cuda --precision bf16
    ./dev bench --peers torch,onnxruntime,torch-compile --chart docs/performance.svg

`torch` is channels-last, and on a GPU every form of PyTorch replays a CUDA graph. Each contender has a fresh process,
and they take turns. A time is the median of the laps, and counts only if three steps agree with the first peer's.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "python")]

from tests.bench.chart import draw_leads  # noqa: E402
from tests.bench.contenders import OURS, PEERS, Contender, Job  # noqa: E402
from tests.bench.networks import NETWORKS  # noqa: E402

# Relative, for the results and for the size of each filter's update.
TOLERANCES = {"f32": (5e-3, 0.1), "tf32": (2e-2, 0.4), "bf16": (8e-2, 0.5)}


class Failure(Exception):
    pass


def wait_until_idle():
    """Pools spin for a while after their last task, and would take the next contender's cores."""
    deadline, busy = time.monotonic() + 1, 1.0
    while busy > 0.001 and time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(0.01)
        busy = time.process_time() - before


def serve(name, pipe, cache):
    warnings.simplefilter("ignore")
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_FREEZING": "1"}
    contender = None
    for method, argument in iter(pipe.recv, None):
        try:
            contender = contender or Contender(name)
            answer = getattr(contender, method)(argument)
        except Exception:
            answer = Failure(f"{name} failed:\n{traceback.format_exc()}")
        wait_until_idle()
        pipe.send(answer)


@contextlib.contextmanager
def spawn(name):
    """Gives a function that calls a method of a new process's Contender."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()

    def call(method, argument):
        try:
            near.send((method, argument))
            answer = near.recv()
        except (EOFError, OSError):
            raise Failure(f"{name} crashed") from None
        if isinstance(answer, Failure):
            raise answer
        return answer

    with tempfile.TemporaryDirectory() as cache:
        process = context.Process(target=serve, args=(name, far, cache))
        process.start()
        far.close()
        try:
            yield call
        finally:
            with contextlib.suppress(OSError):
                near.send(None)
            process.join()


def check(name, start, judge, expected, precision):
    result_tolerance, update_tolerance = TOLERANCES[precision]
    for got, wanted in zip(start.results, expected.results, strict=True):
        error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        if not error <= result_tolerance:
            raise Failure(f"the results of {name} and {judge} differ by {error:.1e}")
    if not np.allclose(start.updates, expected.updates, rtol=update_tolerance, atol=0):
        raise Failure(f"{name} and {judge} updated the weights differently")


def measure(job, calls, options):
    """Each contender's Start and seconds a step. Ours comes first, and then the peer that judges the results."""
    starts = {name: call("start", job) for name, call in calls.items()}
    judge = list(starts)[1]
    for name, start in starts.items():
        check(name, start, judge, starts[judge], job.precision)
    laps = [[call("lap", options.seconds) for call in calls.values()] for _ in range(options.laps)]
    return starts, dict(zip(calls, map(statistics.median, zip(*laps))))


def lead_of(times):
    ours, *peers = times.values()
    return min(peers) / ours


def print_row(label, cells, last=""):
    print(f"{label!s:46}" + "".join(f"{cell:>15}" for cell in cells) + f"{last:>8}", flush=True)


def print_times(label, times):
    print_row(label, [f"{1e3 * seconds:.3f} ms" for seconds in times.values()], f"{lead_of(times):.2f}")


def time_network(job, calls, options):
    starts, times = measure(job, calls, options)
    print_times("  step", times)
    print_row("  first step", [f"{start.seconds:.2f} s" for start in starts.values()])
    print_row("  peak memory", [f"{start.peak_bytes / 1e6:.0f} MB" for start in starts.values()])
    return lead_of(times)


def time_layers(job, calls, options):
    totals = dict.fromkeys(calls, 0.0)
    for layer, count in list(calls.values())[1]("layers", job).items():
        _, times = measure(dataclasses.replace(job, layer=layer), calls, options)
        print_times(f"{count:3} x {layer}", times)
        totals = {name: total + count * times[name] for name, total in totals.items()}
    print_times("  all", totals)
    return lead_of(totals)


def parse_options():
    parser = argparse.ArgumentParser("./dev bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("jobs", nargs="*", metavar="NETWORK[:train|:infer]", help=" ".join(NETWORKS))
    add("--ours", choices=OURS, default="briki", help="compiled, eager, or under torch.compile")
    add("--peers", default="torch,onnxruntime", help=f"some of {','.join(PEERS)} (default: %(default)s)")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--precision", choices=TOLERANCES, default="f32")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--layers", action="store_true", help="time each layer alone, with both gradients for :train")
    add("--laps", type=int, default=5)
    add("--seconds", type=float, help="the least length of a lap (default: 0.2, or 0.03 for layers)")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the leads")
    options = parser.parse_args()
    options.peers = options.peers.split(",")
    options.seconds = options.seconds or (0.03 if options.layers else 0.2)
    if not set(options.peers) <= set(PEERS):
        parser.error(f"the peers are {', '.join(PEERS)}")
    if min(options.laps, options.threads, options.seconds) <= 0:
        parser.error("--laps, --seconds and --threads must be positive")
    jobs = []
    for word in options.jobs or NETWORKS:
        network, _, mode = word.partition(":")
        if network not in NETWORKS or mode not in ("", "train", "infer"):
            parser.error(f"there is no job {word}: give one of {', '.join(NETWORKS)}, with or without :train or :infer")
        for training in [mode == "train"] if mode else [True, False]:
            jobs.append(Job(network, training, options.device, options.precision, options.threads))
            if not any(map(jobs[-1].suits, options.peers)):
                parser.error(f"no peer can run {jobs[-1]}: ONNX Runtime only infers, in f32 on the CPU")
    return jobs, options


def main():
    jobs, options = parse_options()
    leads, failures = {}, 0
    for job in jobs:
        names = [options.ours, *filter(job.suits, options.peers)]
        print_row(job, names, "lead")
        try:
            with contextlib.ExitStack() as stack:
                calls = {name: stack.enter_context(spawn(name)) for name in names}
                leads[job] = (time_layers if options.layers else time_network)(job, calls, options)
        except Failure as failure:
            print(failure, file=sys.stderr, flush=True)
            failures += 1
    if leads:
        print(f"geometric mean of the leads over the best peer: {statistics.geometric_mean(leads.values()):.2f}")
    if leads and options.chart:
        where = f"{options.threads} threads" if options.device == "cpu" else "GPU"
        title = f"Briki's speed over the best of {', '.join(options.peers)} ({options.precision}, {where})"
        options.chart.write_text(draw_leads(title, {(job.network, job.training): leads[job] for job in leads}))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
