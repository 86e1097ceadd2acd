"""`./dev bench` times only contenders that agree, and draws what it measured."""

import dataclasses
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import briki
from tests.bench import compare
from tests.bench.contenders import Start
from tests.bench.networks import NETWORKS
from tests.support import tap


@tap.each(list(NETWORKS))
def test_the_network_fits_its_input(name):
    network = NETWORKS[name]
    shape = network.input_shape("cpu", training=True)
    output = briki.nn.Sequential(*network.layers(briki)).to("meta")(briki.empty(shape, device="meta"))
    assert output.shape[0] == shape[0]
    assert output.dim() == (2 if network.classifies else len(shape))


def test_wrong_results_and_updates_are_refused():
    right = Start([np.array([1.0, 2.0])], [0.5], seconds=1, peak_bytes=1)
    compare.check("ours", right, "peer", right, "f32")
    for results in ([1.0, 2.1], [1.0, np.nan]):
        with tap.raises(compare.Failure, "results", "differ"):
            compare.check("ours", dataclasses.replace(right, results=[np.array(results)]), "peer", right, "f32")
    with tap.raises(compare.Failure, "updated"):
        compare.check("ours", dataclasses.replace(right, updates=[0.0]), "peer", right, "f32")


def test_the_chart_shows_the_printed_lead():
    tap.peer("torch")
    with tempfile.TemporaryDirectory() as folder:
        chart = Path(folder, "leads.svg")
        options = ["--peers", "torch", "--laps", "1", "--seconds", "0.01", "--chart", str(chart)]
        printed = subprocess.check_output([sys.executable, compare.__file__, "lenet:infer", *options], text=True)
        labels = [element.text for element in ElementTree.parse(chart).iter()]
    lead = next(line for line in printed.splitlines() if line.startswith("  step")).split()[-1]
    assert "lenet" in labels
    assert lead in labels


if __name__ == "__main__":
    tap.main()
