"""`./dev bench` times only contenders that agree, and writes what it measured into the manual."""

import dataclasses
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np

import briki
from briki._bench.timing import Failure
from tests.bench import contests, page
from tests.bench.contenders import Start
from tests.bench.contests import Contest, Outcome
from tests.bench.jobs import Job
from tests.bench.networks import NETWORKS
from tests.bench.sections import SECTIONS, Program
from tests.support import tap


@tap.each(list(NETWORKS))
def test_the_network_fits_its_input(name):
    network = NETWORKS[name]
    shape = network.input_shape("cpu", training=True)
    output = network.build(briki).to("meta")(briki.empty(shape, device="meta"))
    assert output.shape[0] == shape[0]
    assert output.dim() == (2 if network.classifies else len(shape))


def test_wrong_results_and_updates_are_refused():
    right = Start([np.array([1.0, 2.0])], [0.5], seconds=1)
    contests.check("ours", right, "peer", right, "f32")
    for results in ([1.0, 2.1], [1.0, np.nan]):
        with tap.raises(Failure, "results", "differ"):
            contests.check("ours", dataclasses.replace(right, results=[np.array(results)]), "peer", right, "f32")
    with tap.raises(Failure, "updated"):
        contests.check("ours", dataclasses.replace(right, updates=[0.0]), "peer", right, "f32")


@tap.each({"training": (True, ["briki", "torch"]), "a file": (False, ["briki-onnx", "torch", "onnxruntime"])})
def test_a_contest_times_every_contender(case):
    training, names = case
    tap.peer("torch"), tap.peer("onnxruntime")
    contest = Contest(Job("lenet", training, "cpu", "f32", 1, batch=2), names)
    with tempfile.TemporaryDirectory() as folder:
        (outcome,) = contests.run_all([contest], folder, 1, 0.001)
    assert list(outcome.seconds) == names and outcome.lead() > 0, outcome


def made_up_result(section):
    """Briki takes 1 ms, and the peers 2 ms for the first job, 3 ms for the next, and so on."""
    if isinstance(section, Program):
        return {"machine": "An abacus", "cores": 2, "table": "| a table |"}
    rows = {}
    for number, job in enumerate(section.jobs):
        seconds = {name: 1e-3 if "briki" in name else 1e-3 * (number + 2) for name in section.names_for(job)}
        rows[section.key(job)] = dataclasses.asdict(Outcome(seconds, dict.fromkeys(seconds, 5e6)))
    return {"machine": "An abacus", "cores": 2, "rows": rows}


def written(results):
    """The page, the README and the chart."""
    names = ("docs/performance.md", "README.md", "docs/performance.svg")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "docs").mkdir()
        for name in names:
            shutil.copy(page.ROOT / name, Path(folder, name))
        page.write(results, Path(folder))
        return [Path(folder, name).read_text() for name in names]


def test_every_table_and_headline_has_its_place():
    text, readme, chart = written({name: made_up_result(section) for name, section in SECTIONS.items()})
    assert text.count("An abacus") == len(SECTIONS)
    assert "| ResNet-18, training | 8 | 1.00 | 1.00 | 3.00 | 3.00 | | | 3.00 |" in text
    assert re.search(r"cpu-train -->3.73. \(least 2.00.\)<!--", readme)  # the fifth root of 2 * 3 * 4 * 5 * 6
    assert {"LeNet", "Swin-T", "11.00"} <= {element.text for element in ElementTree.fromstring(chart).iter()}


def test_a_table_with_a_failed_job_has_no_mean_and_no_headline():
    result = made_up_result(SECTIONS["pytorch"])
    row = next(iter(result["rows"].values()))
    row["failures"]["briki-backend"] = str(row["seconds"].pop("briki-backend"))
    text, readme, _ = written({"pytorch": result})
    table = text.partition("<!-- pytorch -->")[2].partition("<!-- /pytorch -->")[0]
    assert "| ResNet-50, training | 8 | failed | 2.00 | |" in table and "mean" not in table
    assert readme == (page.ROOT / "README.md").read_text()


def test_a_run_keeps_what_it_finished_and_resumes_with_the_rest():
    def program(code):
        return Program((sys.executable, "-c", code))

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(page, "write"):
        path = Path(folder, "figures.json")
        with mock.patch.dict(SECTIONS, loader=program("print('| 1 |')"), ranks=program("print('| 2 |'); 1 / 0")):
            assert list(page.run_programs(["loader", "ranks"], page.Notebook(path), folder)) == ["ranks"]
        with mock.patch.dict(SECTIONS, loader=program("print('| 3 |')"), ranks=program("print('| 4 |')")):
            page.measure(["loader", "ranks"], page.Notebook(path))
        assert [result["table"] for result in page.Notebook(path).results.values()] == ["| 1 |", "| 4 |"]


if __name__ == "__main__":
    tap.main()
