"""Starts a job's contenders, checks that they agree, and times them."""

import contextlib
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from briki._bench.checks import worst_difference
from briki._bench.timing import Failure, Worker, take_turns
from tests.bench.contenders import ENGINES, OURS, PEERS, UNDER_DYNAMO, Contender, uses_torch
from tests.bench.files import Workshop

# Relative, for the results and for the size of each filter's update.
TOLERANCES = {"f32": (5e-3, 0.1), "tf32": (2e-2, 0.4), "bf16": (8e-2, 0.5), "int8": (0.15, 0)}
CORES = len(os.sched_getaffinity(0))
_BEGAN = time.monotonic()


def say(text):
    print(f"[{time.monotonic() - _BEGAN:4.0f} s] {text}", flush=True)


def check(name, start, judge, expected, precision):
    result_tolerance, update_tolerance = TOLERANCES[precision]
    if not (error := worst_difference(start.results, expected.results)) <= result_tolerance:
        raise Failure(f"the results of {name} and {judge} differ by {error:.1e}")
    if not np.allclose(start.updates, expected.updates, rtol=update_tolerance, atol=0):
        raise Failure(f"{name} and {judge} updated the weights differently")


def new_worker(name, can_fork):
    """Importing PyTorch takes seconds, so its workers are forks of one that has. CUDA and a cold start forbid that."""
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # it tidies up after killed workers, aloud
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torchvision"])
    return Worker(name, start_method="forkserver" if can_fork else "spawn")


def ask_workshop(method, job, *arguments):
    with new_worker("the export", can_fork=job.device == "cpu") as worker:
        worker.hold(Workshop)
        return worker.call(method, job, *arguments)


@dataclass
class Outcome:
    """Each is by contender. One that failed has no figures."""

    seconds: dict = field(default_factory=dict)  # of a step, or from a cold start of the first
    bytes: dict = field(default_factory=dict)
    versions: dict = field(default_factory=dict)
    failures: dict = field(default_factory=dict)

    def lead(self):
        """The best peer's time over that of our first contender, if all of ours and some peer have a time."""
        ours, peers = ([self.seconds[name] for name in self.seconds if name in side] for side in (OURS, PEERS))
        return min(peers) / ours[0] if ours and peers and not self.has_failed() else None

    def has_failed(self):
        return any(name in OURS for name in self.failures)


class Contest:
    """The first peer among `names` judges the results. A cold contest times only the first step, with empty caches."""

    def __init__(self, job, names, is_cold=False):
        self.job, self.names, self.is_cold = job, names, is_cold
        self.workers, self.starts, self.outcome = {}, {}, Outcome()
        self.exits = contextlib.ExitStack()

    @contextlib.contextmanager
    def attempt(self, name):
        """A contender that fails drops out, and the others go on."""
        try:
            yield
        except Failure as failure:
            say(f"{self.job}: {failure}\n{failure.details}".rstrip())
            self.outcome.failures[name] = str(failure)
            if name in self.workers:
                self.workers.pop(name).close()

    def enter(self, name, file=None):
        cache = self.exits.enter_context(tempfile.TemporaryDirectory()) if self.is_cold else None
        can_fork = uses_torch(name) and self.job.device == "cpu" and not self.is_cold
        with self.attempt(name):
            worker = self.workers[name] = self.exits.enter_context(new_worker(name, can_fork))
            worker.hold(Contender, name, self.job, file, cache)
            if name in UNDER_DYNAMO and not self.is_cold:
                worker.call("compile")

    def start(self, name):
        with self.attempt(name):
            if name in self.workers and name not in self.starts:
                self.starts[name] = self.workers[name].call("start")
                self.outcome.versions[name] = self.workers[name].call("version")

    def prepare(self, folder):
        missing, file = [name for name in self.names if name not in self.workers | self.outcome.failures], None
        if readers := [name for name in missing if name in ENGINES]:
            with self.attempt(readers[0]):
                file = ask_workshop("file", self.job, folder)
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(lambda name: self.enter(name, file), [n for n in missing if file or n not in readers]))

    def judge(self):
        peers = [name for name in self.names if name in PEERS and name in self.workers]
        for name in [name for name in self.names if name in self.workers]:
            with self.attempt(name):
                if peers:
                    check(name, self.starts[name], peers[0], self.starts[peers[0]], self.job.precision)
                elif set(self.names) & set(PEERS):
                    raise Failure(f"no peer is left to check {name}")

    def run(self, folder, laps, seconds):
        with self.exits:
            self.prepare(folder)
            for name in self.names:
                self.start(name)
            self.judge()
            names = [name for name in self.names if name in self.workers]
            if self.is_cold:
                self.outcome.seconds = {name: self.starts[name].seconds for name in names}
                self.outcome.bytes = {name: self.starts[name].bytes for name in names}
                return self.outcome
            for name in names:
                with self.attempt(name):
                    self.workers[name].call("settle")
            workers = [self.workers[name] for name in names if name in self.workers]
            self.outcome.seconds, failures = take_turns(workers, laps, seconds)
            for name, failure in failures.items():
                with self.attempt(name):
                    raise failure
        return self.outcome


def start_side_by_side(contests):
    """Most of a GPU's benchmark is torch.compile's work on one core, so this does that for all contests at once.

    First steps choose kernels by timing them on the GPU, so those still run one at a time.
    """
    entries = [(contest, name) for contest in contests for name in contest.names if name not in ENGINES]
    entries.sort(key=lambda entry: (entry[1] != "torch-compile", not entry[0].job.training))  # the slowest first
    # Each process would otherwise start a compiler for every core.
    with mock.patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="4"), ThreadPoolExecutor(2 * CORES) as pool:
        futures = {pool.submit(contest.enter, name): (contest, name) for contest, name in entries}
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            contest, name = futures[future]
            contest.start(name)
            say(f"started {done} of {len(entries)}: {contest.job} in {name}")


def run_all(contests, folder, laps=5, seconds=0.2):
    """Yields each contest's outcome as it ends. ONNX files are kept in `folder`."""
    with contextlib.ExitStack() as stack:
        for contest in contests:
            stack.enter_context(contest.exits)
        start_side_by_side([contest for contest in contests if contest.job.device != "cpu" and not contest.is_cold])
        for contest in contests:
            is_slow = contest.job.training and contest.job.device == "cpu"
            yield contest.run(folder, min(laps, 3) if is_slow else laps, seconds)
