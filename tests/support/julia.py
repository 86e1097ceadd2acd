"""Runs Julia programs with the checkout's package."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support import tap

ROOT = Path(__file__).resolve().parents[2]


def command(*arguments, project=ROOT / "julia"):
    """Unoptimised, as compiling is most of a short program's time. The package's own image is optimised anyway."""
    if not (julia := os.environ.get("BRIKI_JULIA") or shutil.which("julia")):
        tap.skip("there is no Julia")
    return [julia, "--startup-file=no", "-O0", f"--project={project}", *map(str, arguments)]


def run(words, folder=None, **variables):
    """Gives what the program printed. A variable that is None is unset."""
    merged = {
        name: str(value)
        for name, value in {**os.environ, "BRIKI_DEVICE": tap.DEVICE, **variables}.items()
        if value is not None
    }
    done = subprocess.run(words, cwd=folder, env=merged, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"status {done.returncode}: {done.stdout[-1000:]}{done.stderr[:3000]}"
    return done.stdout
