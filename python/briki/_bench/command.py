"""`python -m briki bench`: one ONNX file in each precision, beside the runtimes that are installed."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import tempfile
import textwrap
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import briki
from briki._bench import checks, profile
from briki._bench.engines import PEERS, Arrays, Briki, Engine, PlainBriki, Task
from briki._bench.inputs import make_batches, named_axes
from briki._bench.timing import Failure, Worker, milliseconds, take_turns
from briki.errors import ArgumentError
from briki.onnx._quantize import quantize_file

BRIKI_FAILED, OTHER_OUTPUTS_ARE_OFF = 1, 3  # exit statuses; 2 is for bad options
_PRECISIONS = {"cpu": ("f32", "bf16", "int8"), "cuda": ("f32", "tf32", "bf16", "f16")}
_LAPS = 5
_CALIBRATION_SECONDS = 2  # for one pass over the batches; the quantiser makes about five
_PATIENCE = 10  # slow models get fewer laps, so that a precision takes about this many times --seconds


@dataclass
class _Result:
    """Of one engine in one precision."""

    outputs: list[Arrays] = field(default_factory=list)  # of the first call, and of one after the laps
    seconds: float = 0.0
    failure: Failure | None = None
    explanation: str = ""
    version: str = ""


def _say(text: str = "") -> None:
    print(text, flush=True)


def _one_line(failure: Failure) -> str:
    return textwrap.shorten(str(failure), 400)


def _chosen_peers(names: list[str] | None) -> list[type[Engine]]:
    if missing := [name for name in names or () if not PEERS[name].is_installed()]:
        raise ArgumentError(f"{missing[0]} is not installed")
    return [peer for name, peer in PEERS.items() if (peer.is_installed() if names is None else name in names)]


def _chosen_precisions(asked: list[str] | None, device: briki.device) -> list[str]:
    if device.type not in _PRECISIONS:
        raise ArgumentError(f"the device must be the CPU or a GPU, not {device}")
    suited = _PRECISIONS[device.type]
    if unsuited := [precision for precision in asked or () if precision not in suited]:
        raise ArgumentError(f"{unsuited[0]} gains nothing on {device}: choose from {', '.join(suited)}")
    return [precision for precision in suited if precision in (asked or suited)]


def _declared_precision(model: Any) -> str:
    """int8, f16, bf16 or f32: what the file itself computes in."""
    if model._is_quantized:
        return "int8"
    types = {weight.dtype for weight in model.parameters()} | {port["dtype"] for port in model.inputs + model.outputs}
    return "bf16" if briki.bfloat16 in types else "f16" if briki.float16 in types else "f32"


class _Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.peers = options, _chosen_peers(options.peers)
        device, threads = briki.device(options.device), options.threads or briki.get_num_threads()
        self.precisions = _chosen_precisions(options.precision, device)
        briki.set_num_threads(threads)
        model = briki.load_onnx(options.model)
        self.batches = make_batches(model.inputs, options.samples, dict(options.shape))
        axes = named_axes(model.inputs, self.batches[0])
        self.task = Task(options.model, self.batches[0], "f32", str(device), threads, axes)
        self.declared = _declared_precision(model)
        self.has_open_axes = any(not isinstance(n, int) for port in model.inputs for n in port["shape"] or ())
        self.expected: list[np.ndarray | None] = []
        self.alarms: list[str] = []
        self.is_ours_right = True

    def introduce(self) -> None:
        options, task = self.options, self.task
        _say(f"model    {options.model}" + (f", which is in {self.declared}" if self.declared != "f32" else ""))
        for name, x in task.inputs.items():
            _say(f"input    {name}: {x.dtype} {list(x.shape)}")
        if options.samples is None:
            sizes = ", and --shape other sizes" if self.has_open_axes else ""
            _say(f"         The values are made up: --samples gives real ones{sizes}.")
        _say(f"device   {task.device}: {briki.cuda.get_device_name(task.device)}")
        if options.peers is None and (absent := [name for name, peer in PEERS.items() if peer not in self.peers]):
            _say(f"peers    To compare, pip install {' '.join(absent)}")

    def worker(self, engine: type[Engine]) -> Worker:
        return Worker(engine.title, self.options.timeout if engine in self.peers else None)

    def find_expected(self) -> None:
        """The peer that is closest to Briki judges, so that one wrong peer does not condemn the rest."""
        task = dataclasses.replace(self.task, device="cpu")
        with contextlib.ExitStack() as stack:
            plain = stack.enter_context(self.worker(PlainBriki))
            peers = [stack.enter_context(self.worker(peer)) for peer in self.peers]
            plain.hold(PlainBriki, task)
            ours, began = plain.call("outputs"), time.perf_counter()
            again, self.plain_seconds = plain.call("outputs"), time.perf_counter() - began
            theirs = {}
            for peer, worker in zip(list(self.peers), peers):
                try:
                    worker.hold(peer, task)
                    theirs[peer.title] = worker.call("outputs")
                except Failure as failure:
                    _say(f"peers    {_one_line(failure)}")
                    self.peers.remove(peer)
                    continue
                if checks.worst_difference(ours, theirs[peer.title]) <= checks.TOLERANCES[self.declared]:
                    break
        judge = min(theirs, key=lambda name: checks.worst_difference(ours, theirs[name]), default=PlainBriki.title)
        expected = theirs.get(judge, ours)
        _say(f"check    against {judge}, on the CPU")
        is_random = [checks.difference(a, b) > 0 for a, b in zip(ours, again)]
        self.expected = [None if random else x for x, random in zip(expected, is_random + [False] * len(expected))]
        if any(is_random):
            _say(f"         NOT CHECKED: {sum(is_random)} of {len(ours)} outputs, which change from call to call")

    def quantized(self, folder: str) -> str | None:
        """The path of the model in int8, if it has such a form."""
        path = os.path.join(folder, "int8.onnx")
        batches = self.batches[: max(1, int(_CALIBRATION_SECONDS / self.plain_seconds))]
        try:
            samples = [[briki.tensor(x) for x in batch.values()] for batch in batches]
            layers = quantize_file(self.task.path, path, samples, (), None).layers
        except briki.Error as refusal:
            _say(f"int8       not timed: {refusal}")
            return None
        if kept := sum(not layer.quantized for layer in layers):
            _say(f"int8       {kept} of {len(layers)} layers stay in f32, since they would lose too much")
        return path

    def run(self, task: Task) -> dict[str, _Result]:
        engines: list[type[Engine]] = [Briki, *(peer for peer in self.peers if peer.runs(task.device, task.precision))]
        results = {engine.title: _Result() for engine in engines}

        @contextlib.contextmanager
        def attempt(worker: Worker) -> Any:
            try:
                yield results[worker.name]
            except Failure as failure:
                results[worker.name].failure = failure

        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(self.worker(engine)) for engine in engines]
            for engine, worker in zip(engines, workers):
                with attempt(worker) as result:
                    worker.hold(engine, task)
                    result.outputs.append(worker.call("outputs"))
                    worker.call("lap", self.options.seconds / _LAPS)  # warms up
            workers = [worker for worker in workers if not results[worker.name].failure]
            seconds = self.options.seconds
            times, failures = take_turns(workers, _LAPS, seconds / _LAPS, _PATIENCE * seconds)
            for worker in workers:
                with attempt(worker) as result:
                    if worker.name in failures:
                        raise failures[worker.name]
                    result.outputs.append(worker.call("outputs"))
                    result.seconds = times[worker.name]
                    result.version = worker.call("version")
                    result.explanation = worker.call("explain") if worker.name == Briki.title else ""
        # What fails on the file itself would only fail again, and may take long over it.
        if task.precision == "f32":
            self.peers = [peer for peer in self.peers if peer not in engines or not results[peer.title].failure]
        return results

    def report(self, precision: str, results: dict[str, _Result]) -> None:
        """Prints a precision's rows. A wrong output earns no comparison."""
        label = self.declared if precision == "f32" and self.declared == "int8" else precision
        errors = {
            name: max(checks.worst_difference(outputs, self.expected) for outputs in result.outputs)
            for name, result in results.items()
            if not result.failure
        }
        tolerance = max(checks.TOLERANCES[precision], checks.TOLERANCES[self.declared])
        verdicts = checks.verdicts(errors, tolerance, is_narrowed=precision != "f32")
        is_checked = any(x is not None for x in self.expected)
        ours_count = verdicts.get(Briki.title, "WRONG") != "WRONG"
        self.is_ours_right &= ours_count
        for name, result in results.items():
            if result.failure:
                _say(f"{label:<10} {_one_line(result.failure)}")
                continue
            compared = name != Briki.title and ours_count and verdicts[name] != "WRONG"
            lead = f"{result.seconds / results[Briki.title].seconds:.2f}x" if compared else ""
            check = f"{errors[name]:8.1e}  {verdicts[name]}" if is_checked else f"{'':8}  not checked"
            _say(f"{label:<10} {f'{name} {result.version}':<21} {milliseconds(result.seconds):>9} {lead:>13}  {check}")
            if verdicts[name] == "WRONG":
                self.alarms.append(
                    f"WRONG OUTPUT: {name} in {label} is off by {errors[name]:.1e}, where {tolerance:g} is allowed."
                )
        if "INEXACT" in verdicts.values():
            advice = "" if self.options.samples else " Made-up inputs can cause that: try --samples."
            self.alarms.append(f"INEXACT: {label} changes this model's outputs by more than {tolerance:.0%}.{advice}")

    def main(self) -> int:
        self.introduce()
        self.find_expected()
        _say("\nprecision  engine                ms a call  Briki's lead     error  output")
        explanations = {}
        with tempfile.TemporaryDirectory() as folder:
            for precision in ["f32"] if self.declared == "int8" else self.precisions:
                if path := self.quantized(folder) if precision == "int8" else self.task.path:
                    results = self.run(dataclasses.replace(self.task, path=path, precision=precision))
                    self.report(precision, results)
                    if not (ours := results[Briki.title]).failure:
                        explanations["int8" if self.declared == "int8" else precision] = ours.explanation
        for number, (precision, explanation) in enumerate(explanations.items()):
            if self.options.kernels:
                _say(f"\nBriki's kernels in {precision}:\n{explanation}")
            elif number == 0:
                _say(
                    f"\nWhere Briki's time goes in {precision} (--kernels lists all):\n{profile.describe(explanation)}"
                )
        if self.alarms:
            _say("\n" + "\n".join(self.alarms))
        if not (self.is_ours_right and explanations):
            return BRIKI_FAILED
        return OTHER_OUTPUTS_ARE_OFF if self.alarms else 0


def bench(options: argparse.Namespace) -> int:
    """Gives the exit status. A model that Briki cannot load or run raises `Error`."""
    try:
        return _Bench(options).main()
    except Failure as failure:
        guessed = "" if options.samples else " If the made-up inputs do not suit the model, give --shape or --samples."
        raise briki.Error(f"{failure}.{guessed}") from None
