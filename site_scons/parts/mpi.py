"""The plug-in for distributed training, built where pkg-config knows an MPI."""

import shutil
import subprocess
from typing import Any

from SCons.Script import Import

Import("env")


def find_mpi() -> dict[str, Any] | None:
    """The flags for compiling and for linking, or None."""
    if not shutil.which("pkg-config") or env["IS_CROSS"]:  # a cross compiler cannot use the host's MPI
        return None
    for package in ("mpi-c", "ompi-c", "mpich"):
        found = subprocess.run(
            ["pkg-config", "--cflags", "--libs", package], capture_output=True, text=True, check=False
        )
        if found.returncode == 0:
            return env.ParseFlags(found.stdout)
    return None


if mpi := find_mpi():
    includes = [flag for folder in mpi["CPPPATH"] for flag in ("-isystem", str(folder))]
    plugin = env.SharedLibrary(
        "$BUILD/lib/briki_mpi",
        [env.Objects(["backends/mpi/*.c"], CFLAGS=[*env["CFLAGS"], "-O3", *includes]), env["BASE_OBJECTS"]],
        LIBS=[*mpi["LIBS"], *env["LIBS"]],
        LIBPATH=mpi["LIBPATH"],
        LINKFLAGS=[*env["LINKFLAGS"], *mpi["LINKFLAGS"], *env["STAYING_LOADED"]],
    )
    env["MPI_PLUGIN"] = plugin
    env.Alias("mpi", plugin)
    env.Default("mpi")
