"""The tables of docs/performance.md: what each measures, and how it reads."""

import os
import statistics
import sys
from dataclasses import dataclass

from briki._bench.timing import milliseconds
from tests.bench.contenders import can_run
from tests.bench.contests import CORES
from tests.bench.jobs import Job
from tests.bench.networks import EVERY_NETWORK, GROUPS
from tests.bench.tables import markdown

TITLES = {
    "briki": "Briki",
    "briki-eager": "Briki, eager",
    "briki-backend": "Briki",
    "briki-onnx": "Briki",
    "torch": "PyTorch",
    "torch-compile": "`torch.compile`",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
MODES = {True: "training", False: "inference"}


def title_of(job):
    return f"{EVERY_NETWORK[job.network].title}, {MODES[job.training]}"


def cell(name, outcome, show=milliseconds):
    return show(outcome.seconds[name]) if name in outcome.seconds else "failed" if name in outcome.failures else ""


def lead_cell(outcome):
    return f"{outcome.lead():.2f}" if outcome.lead() else ""


def key_of(job):
    return f"{job} {job.precision}"


@dataclass(frozen=True)
class Section:
    """A row for each job, and a column for each contender. `outcomes` are by key, and may lack some jobs."""

    jobs: list
    names: tuple
    headlines: tuple = ()  # the README's names for the leads in training and in inference

    is_cold = False
    key = staticmethod(key_of)

    def names_for(self, job):
        return [name for name in self.names if can_run(name, job)]

    def finished(self, outcomes):
        return [(job, outcomes[self.key(job)]) for job in self.jobs if self.key(job) in outcomes]

    def leads(self, outcomes, training):
        """By job. None unless each has one, since a mean of some would mislead."""
        wanted = [job for job in self.jobs if job.training == training]
        leads = {job: outcome.lead() for job, outcome in self.finished(outcomes) if job in wanted and outcome.lead()}
        return leads if wanted and len(leads) == len(wanted) else None

    def table(self, outcomes):
        rows = []
        for training, mode in MODES.items():
            for job, outcome in self.finished(outcomes):
                if job.training == training:
                    times = [cell(name, outcome) for name in self.names]
                    rows.append([title_of(job), str(job.input_shape()[0]), *times, lead_cell(outcome)])
            if leads := self.leads(outcomes, training):
                mean = statistics.geometric_mean(leads.values())
                rows.append([f"**{mode}, geometric mean**", *[""] * (len(self.names) + 1), f"**{mean:.2f}**"])
        return markdown(["ms a step", "batch", *map(TITLES.get, self.names), "lead"], rows)


class ColdStarts(Section):
    is_cold = True

    def table(self, outcomes):
        rows = [
            [
                title_of(job),
                TITLES[name],
                cell(name, outcome, "{:.2f}".format),
                f"{outcome.bytes[name] / 1e6:,.0f}" if name in outcome.bytes else "",
            ]
            for job, outcome in self.finished(outcomes)
            for name in self.names_for(job)
        ]
        return markdown(["job", "in", "seconds to the first result", "MB"], rows)


class Scaling(Section):
    @staticmethod
    def key(job):
        return f"{job} {job.threads}"

    def table(self, outcomes):
        counts, rows = list(dict.fromkeys(job.threads for job in self.jobs)), {}
        for job, outcome in self.finished(outcomes):
            label = f"{title_of(job)}, batch {job.input_shape()[0]}"
            rows.setdefault(label, dict.fromkeys(counts, ""))[job.threads] = cell("briki", outcome)
        return markdown(["ms a step, by threads", *map(str, counts)], [[x, *rows[x].values()] for x in rows])


@dataclass(frozen=True)
class Program:
    """A benchmark that prints its own table. It runs in the checkout's root, and `MODEL` is ResNet-50's ONNX file."""

    words: tuple

    jobs = headlines = ()


def script(name, *arguments):
    return Program((sys.executable, f"tests/bench/{name}.py", *arguments))


def jobs_of(group, modes, device="cpu", precision="f32"):
    return [Job(network, mode, device, precision, CORES) for mode in modes for network in GROUPS.get(group, [group])]


BOTH, TRAIN, INFER = (True, False), (True,), (False,)
FILE_ENGINES = ("briki-onnx", "onnxruntime", "openvino")
MODEL = Job("tv-resnet50", False, "cpu", "f32", CORES)
COUNTS = [count for count in (1, 2, 4, 8, 16) if count <= CORES]  # of threads or ranks
RANKS = ",".join(map(str, COUNTS))
SCALED = [("mobilenet2", True), ("lenet", True), ("resnet18", False), ("mobilenet2", False)]

# In the order of measuring, which puts the README's figures first.
ON_THE_CPU = {
    "cpu": Section(
        jobs_of("main", BOTH),
        ("briki", "briki-eager", "torch", "torch-compile", "onnxruntime", "openvino"),
        ("cpu-train", "cpu-infer"),
    ),
    "pytorch": Section(jobs_of("torchvision", TRAIN), ("briki-backend", "torch"), ("pytorch-train", None)),
    "f32": Section(jobs_of("torchvision", INFER), FILE_ENGINES, (None, "onnx-f32")),
    "bf16": Section(jobs_of("torchvision", INFER, precision="bf16"), ("briki-onnx", "openvino"), (None, "onnx-bf16")),
    "int8": Section(jobs_of("torchvision", INFER, precision="int8"), FILE_ENGINES, (None, "onnx-int8")),
    "cpu-start": ColdStarts(jobs_of("resnet18", TRAIN), ("briki", "briki-eager", "torch", "torch-compile")),
    "cpu-bf16": Section(jobs_of("main", BOTH, precision="bf16"), ("briki", "torch", "openvino")),
    "threads": Scaling([Job(*job, "cpu", "f32", threads) for job in SCALED for threads in COUNTS], ("briki",)),
    "c-start": script("startup", os.environ.get("BRIKI_ONNXRUNTIME", ".tools/onnxruntime"), "resnet50"),
    "serving": Program(("build/examples/throughput", MODEL)),
    "accuracy": script("accuracy"),
    "attention": script("attention"),
    "host-code": script("compiled", "impure", "serving"),
    "loader": script("loader", "--workers=1,2"),
    "ranks": script("distributed", f"--ranks={RANKS}", "--contenders=briki,gloo", "--steps=2"),
    "julia": script("julia_lenet"),
}
ON_THE_GPU = {
    "gpu": Section(jobs_of("main", BOTH, "cuda", "bf16"), ("briki", "torch-compile"), ("gpu-train", "gpu-infer")),
    "gpu-pytorch": Section(
        jobs_of("torchvision", TRAIN, "cuda", "bf16"), ("briki-backend", "torch-compile"), ("gpu-pytorch-train", None)
    ),
    "gpu-start": ColdStarts(jobs_of("resnet18", TRAIN, "cuda", "bf16"), ("briki", "torch-compile")),
}
SECTIONS = ON_THE_CPU | ON_THE_GPU
