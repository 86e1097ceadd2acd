"""A place outside the checkout, and commands that know nothing of the checkout's settings."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.io.files import ROOT

SCRATCH = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, SCRATCH)
FRESH = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "BRIKI_", "LD_"))}


def run(*command, cwd=SCRATCH, stdin=None, **variables):
    options = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "check": False}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=FRESH | variables, **options)
    assert done.returncode == 0, f"{command[:4]}: status {done.returncode}: {done.stdout[-3000:]}"
    return done.stdout


@functools.cache
def checkout():
    """A copy with the compiled objects. Building in place could link the library anew while other suites use it."""

    def left_out(folder, names):
        if Path(folder) == ROOT / "build":
            return set(names) - {"obj", "generated", "signatures.dblite"}
        return [name for name in names if name.startswith(".")]

    return shutil.copytree(ROOT, SCRATCH / "checkout", symlinks=True, ignore=left_out)


def needed_by(binary):
    return {line.split()[1] for line in run("objdump", "-p", binary).splitlines() if " NEEDED " in line}
