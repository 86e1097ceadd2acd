"""Short ways to make tensors on the device under test, and to run a script in a process of its own."""

import os
import subprocess
import sys
import textwrap

import briki
from tests.support import tap


def values(data, grad=False, dtype=briki.float32):
    return briki.tensor(data, dtype=dtype, device=tap.DEVICE, requires_grad=grad)


def labels(data):
    return values(data, dtype=briki.int64)


def line(data, grad=False):
    """One sample with one channel."""
    return values([[data]], grad)


def ones(*shape, **options):
    return briki.ones(shape, device=tap.DEVICE, **options)


def run_python(script, **variables):
    """Gives all that the script printed, on either stream. It must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, f"status {done.returncode}: {done.stdout}"
    return done.stdout
