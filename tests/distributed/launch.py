"""Starts jobs whose ranks talk only over shared memory and the loopback interface."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support import tap

ROOT = Path(__file__).resolve().parents[2]
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
}


def mpirun(ranks, *command, options=(), timeout=240, **variables):
    """Gives the exit status and all that was printed. A variable that is None is unset."""
    if not shutil.which("mpirun") or not (ROOT / "build/lib/libbriki_mpi.so").exists():
        tap.skip("Open MPI is not installed, or the plug-in is not built")
    merged = {**os.environ, **SETTINGS, "BRIKI_NUM_THREADS": "1", **variables}
    if ranks > 1:  # with this Open MPI 5 binds no rank, so a job of one is left to show its default
        merged["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
    done = subprocess.run(
        ["mpirun", "--timeout", str(timeout), "-n", str(ranks), *map(str, (*options, *command))],
        env={name: value for name, value in merged.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert "time limit" not in done.stdout, f"the job hung: {done.stdout[-3000:]}"
    return done.returncode, done.stdout
