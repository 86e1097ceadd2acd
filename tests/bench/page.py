"""Measures the figures of docs/performance.md, and writes them there, in its chart and in the README.

    ./dev bench page --cpu            the CPU's tables
    ./dev bench page --gpu            the GPU's
    ./dev bench page int8 pytorch     some tables

Every row is saved and written as soon as it is measured. To measure on a machine that was handed a built tree, run
`PYTHONPATH=python:. python -m tests.bench.page --gpu --results FILE` there, and add --write at home.
"""

import argparse
import dataclasses
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import briki
from tests.bench.chart import draw_leads
from tests.bench.contests import CORES, Contest, Outcome, ask_workshop, run_all, say
from tests.bench.networks import EVERY_NETWORK
from tests.bench.sections import MODEL, MODES, ON_THE_CPU, ON_THE_GPU, SECTIONS, Program, cell, lead_cell

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = {"torch": "PyTorch", "torch-compile": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
TIMES = "\N{MULTIPLICATION SIGN}"
CHARTED = ("cpu", "pytorch", "f32")


def describe_machine(device):
    if device != "cpu":
        return briki.cuda.get_device_name(device)
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    family = f" (family {fields['cpu family']}, model {fields['model']})" if "cpu family" in fields else ""
    cores = f"{CORES} {'virtual ' * ('hypervisor' in fields.get('flags', ''))}cores"
    kernels = re.sub(r", \d+ threads?", "", briki.cuda.get_device_name("cpu"))
    return f"{cores} of {fields.get('model name', 'a CPU')}{family}, with {kernels}"


def fill(path, name, text):
    """Replaces what stands between the comments `name` and `/name`."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = path.read_text().partition(opening)
    if closing not in rest:
        raise LookupError(f"{path} lacks the comments {opening} and {closing}")
    path.write_text(before + opening + text + closing + rest.partition(closing)[2])


def write(results, root=ROOT):
    """`results` has, for each section that was measured, a machine and either some rows or a program's table."""
    charted = {}
    for name, result in results.items():
        section, outcomes = SECTIONS[name], {key: Outcome(**row) for key, row in result.get("rows", {}).items()}
        versions = {LIBRARIES[x]: v for row in outcomes.values() for x, v in row.versions.items() if x in LIBRARIES}
        peers = ", ".join(f"{library} {version}" for library, version in versions.items())
        caption = f"{result['machine']}. {peers and peers + '. '}`./dev bench page {name}`"
        table = result.get("table") or section.table(outcomes)
        fill(root / "docs/performance.md", name, f"\n\n{table}\n\n{caption}\n\n")
        for training, headline in zip(MODES, section.headlines):
            if headline and (leads := section.leads(outcomes, training)):
                mean, least = statistics.geometric_mean(leads.values()), min(leads.values())
                fill(root / "README.md", headline, f"{mean:.2f}{TIMES} (least {least:.2f}{TIMES})")
                if name in CHARTED:
                    charted |= {(EVERY_NETWORK[job.network].title, training): lead for job, lead in leads.items()}
    if charted and "cpu" in results:
        title = f"Briki's speed over the fastest peer, in f32 on {results['cpu']['cores']} CPU cores"
        (root / "docs/performance.svg").write_text(draw_leads(title, charted))


class Notebook:
    """The results so far. Each new one is saved and written at once, so that an interrupted run keeps it."""

    def __init__(self, path):
        self.path, self.results = path, json.loads(path.read_text()) if path.exists() else {}

    def section(self, name, device="cpu"):
        return self.results.setdefault(name, {"machine": describe_machine(device), "cores": CORES})

    def save(self, name):
        (part := self.path.with_suffix(".part")).write_text(json.dumps(self.results, indent=1))
        part.replace(self.path)
        write({each: result for each, result in self.results.items() if each == name or {each, name} <= set(CHARTED)})


def hold_contests(names, notebook, folder):
    """Those that the notebook lacks. Yields the name of a section whenever Briki fails one of its jobs."""

    def is_done(name, job):
        row = notebook.results.get(name, {}).get("rows", {}).get(SECTIONS[name].key(job))
        return row is not None and not Outcome(**row).has_failed()

    todo = [
        (name, Contest(job, SECTIONS[name].names_for(job), SECTIONS[name].is_cold))
        for name in names
        for job in SECTIONS[name].jobs
        if not is_done(name, job)
    ]
    outcomes = run_all([contest for _, contest in todo], folder)
    for number, (outcome, (name, contest)) in enumerate(zip(outcomes, todo), 1):
        job = contest.job
        notebook.section(name, job.device).setdefault("rows", {})[SECTIONS[name].key(job)] = dataclasses.asdict(outcome)
        notebook.save(name)
        times = ", ".join(f"{each} {cell(each, outcome)}" for each in contest.names)
        say(f"{number} of {len(todo)}, {name}, {job}, in ms: {times}. {lead_cell(outcome)}")
        if outcome.has_failed():
            yield name


def run_programs(names, notebook, folder):
    """Those that the notebook lacks. Yields the name of each that fails."""
    for name in [name for name in names if isinstance(SECTIONS[name], Program) and name not in notebook.results]:
        words = [ask_workshop("file", MODEL, folder) if word is MODEL else word for word in SECTIONS[name].words]
        done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=False)
        printed = done.stdout.strip()
        if done.returncode or not printed:
            say(f"{name} failed:\n{printed}\n{done.stderr[-2000:]}")
            yield name
            continue
        notebook.section(name)["table"] = printed if printed.startswith("|") else f"```text\n{printed}\n```"
        notebook.save(name)
        say(f"{name}:\n{printed}")


def measure(names, notebook):
    with tempfile.TemporaryDirectory() as folder:
        failed = [*hold_contests(names, notebook, folder), *run_programs(names, notebook, folder)]
    if failed:
        sys.exit(f"Incomplete tables: {', '.join(dict.fromkeys(failed))}. --resume measures only what they lack")


def warm(names):
    jobs = [job for name in names for job in SECTIONS[name].jobs if "torch-compile" in SECTIONS[name].names_for(job)]
    for job in dict.fromkeys(jobs):
        with (contest := Contest(job, ["torch-compile"])).exits:
            contest.enter("torch-compile")
        say(f"compiled {job}")


def main():
    formatter = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser("./dev bench page", description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("tables", nargs="*", metavar="TABLE", help=" ".join(SECTIONS))
    add("--cpu", action="store_true", help=" ".join(ON_THE_CPU))
    add("--gpu", action="store_true", help=" ".join(ON_THE_GPU))
    add("--results", type=Path, default=ROOT / "build/figures.json", metavar="FILE", help="where rows are saved")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--resume", action="store_true", help="measure only the rows that the file lacks")
    only("--write", action="store_true", help="measure nothing, and write the file's rows")
    only("--warm", action="store_true", help="only fill torch.compile's cache, which needs no quiet machine")
    options = parser.parse_args()
    names = list(dict.fromkeys([*ON_THE_CPU] * options.cpu + [*ON_THE_GPU] * options.gpu + options.tables))
    if not set(names) <= set(SECTIONS) or not (names or options.write):
        parser.error(f"give --cpu, --gpu, or some of the tables {', '.join(SECTIONS)}")
    if options.write and not options.results.exists():
        parser.error(f"there is no {options.results}")
    needs_gpu = not options.write and any(job.device != "cpu" for name in names for job in SECTIONS[name].jobs)
    if needs_gpu and not briki.cuda.is_available():
        parser.error("there is no GPU: see python -m briki doctor")
    notebook = Notebook(options.results)
    if options.write:
        write({name: result for name, result in notebook.results.items() if name in (names or SECTIONS)})
    elif options.warm:
        warm(names)
    else:
        for name in () if options.resume else names:
            notebook.results.pop(name, None)
        measure(names, notebook)


if __name__ == "__main__":
    main()
