"""Times Briki beside PyTorch, ONNX Runtime and OpenVINO, on the same networks, weights and inputs.

    ./dev bench                                  five networks of our own, training and inference
    ./dev bench resnet50 unet:infer              others
    ./dev bench torchvision:train                under PyTorch
    ./dev bench torchvision:infer --precision f32,bf16,int8 --peers onnxruntime,openvino
    ./dev bench lenet:train --layers             each convolution and dense layer alone
    ./dev bench resnet18:train --cold --peers torch,torch-compile
    ./dev bench --device cuda --precision bf16 --peers torch-compile
    ./dev bench page --help                      the figures of docs/performance.md

`torch` is channels-last, and on a GPU every form of PyTorch replays a CUDA graph. Each contender has a fresh process,
and they take turns. A time is the median of the laps, and counts only if three steps agree with the first peer's.
"""

import argparse
import dataclasses
import itertools
import statistics
import sys
import tempfile

from briki._bench.options import positive, some_of
from briki._bench.timing import milliseconds
from tests.bench.contenders import ENGINES, OURS, PEERS, can_run
from tests.bench.contests import CORES, TOLERANCES, Contest, Outcome, ask_workshop, run_all
from tests.bench.jobs import Job
from tests.bench.networks import EVERY_NETWORK, GROUPS


def print_row(label, cells, last=""):
    print(f"{label!s:46}" + "".join(f"{cell:>15}" for cell in cells) + f"{last:>8}", flush=True)


def print_times(label, names, outcome):
    cells = [f"{milliseconds(outcome.seconds[name])} ms" if name in outcome.seconds else "failed" for name in names]
    print_row(label, cells, f"{outcome.lead():.2f}" if outcome.lead() else "")


def contenders_of(job, options):
    """Without --ours, the first of Briki's forms that can run the job."""
    fitting = ("briki", "briki-backend" if job.training else "briki-onnx", "briki-onnx")
    ours = [name for name in ([options.ours] if options.ours else fitting) if can_run(name, job)]
    return ours[:1] + [name for name in options.peers if can_run(name, job)]


def print_heading(job, names):
    print_row(f"{job}, {job.precision}" + (f", {job.threads} threads" if job.device == "cpu" else ""), names, "lead")


def time_networks(jobs, options, folder):
    contests = [Contest(job, contenders_of(job, options), options.cold) for job in jobs]
    for outcome, contest in zip(run_all(contests, folder, options.laps, options.seconds), contests):
        print_heading(contest.job, contest.names)
        print_times("  first step" if options.cold else "  step", contest.names, outcome)
        if options.cold:
            used = outcome.bytes
            print_row("  memory", [f"{used[name] / 1e6:.0f} MB" if name in used else "" for name in contest.names])
        yield outcome


def time_layers(jobs, options, folder):
    for job in jobs:
        counts = ask_workshop("layers", job)
        parts = [dataclasses.replace(job, layer=layer) for layer in counts]
        names = contenders_of(parts[0], options)
        total = Outcome(dict.fromkeys(names, 0.0))
        print_heading(job, names)
        outcomes = run_all([Contest(part, names) for part in parts], folder, options.laps, options.seconds)
        for outcome, layer in zip(outcomes, counts):
            print_times(f"{counts[layer]:3} x {layer}", names, outcome)
            total.failures |= outcome.failures
            left = [name for name in total.seconds if name in outcome.seconds]
            total.seconds = {name: total.seconds[name] + counts[layer] * outcome.seconds[name] for name in left}
        print_times("  all", names, total)
        yield total


def parse_options():
    parser = argparse.ArgumentParser("./dev bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, known = parser.add_argument, [*GROUPS, *EVERY_NETWORK]
    add("jobs", nargs="*", default=["main"], metavar="NETWORK[:train|:infer]", help=" ".join(known))
    add("--ours", choices=OURS, help="compiled, eager, under torch.compile, or from an ONNX file")
    add("--peers", type=some_of(PEERS), default="torch,onnxruntime,openvino", help=f"some of {','.join(PEERS)}")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--precision", type=some_of(TOLERANCES), default="f32", help=f"some of {','.join(TOLERANCES)}")
    add("--threads", type=positive(int), default=CORES)
    add("--batch", type=positive(int), help="in place of each network's own")
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--layers", action="store_true", help="time each layer alone, with both gradients for :train")
    kind("--cold", action="store_true", help="time the first step with empty caches, and measure memory")
    add("--laps", type=positive(int), default=5, help="at most 3 for training on the CPU (default: 5)")
    add("--seconds", type=positive(float), help="the least length of a lap (default: 0.2, or 0.03 for layers)")
    options, jobs = parser.parse_args(), []
    options.seconds = options.seconds or (0.03 if options.layers else 0.2)
    for word in options.jobs:
        name, _, mode = word.partition(":")
        if name not in known or mode not in ("", "train", "infer"):
            parser.error(f"there is no job {word}: give one of {', '.join(known)}, with or without :train or :infer")
        modes = [mode == "train"] if mode else [True, False]
        for network, training, precision in itertools.product(GROUPS.get(name, [name]), modes, options.precision):
            jobs.append(job := Job(network, training, options.device, precision, options.threads, options.batch))
            names = contenders_of(job, options)
            if len(names) < 2 or names[0] not in OURS:
                parser.error(
                    f"{job} in {precision} needs Briki and a peer, but only {names} can run it. int8 is only for "
                    f"{', '.join(ENGINES)}, which only infer. torchvision's networks need PyTorch or a file"
                )
    return jobs, options


def main():
    jobs, options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        leads = [each.lead() for each in (time_layers if options.layers else time_networks)(jobs, options, folder)]
    if not all(leads):
        return 1
    print(f"lead over the best peer: geometric mean {statistics.geometric_mean(leads):.2f}, least {min(leads):.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
