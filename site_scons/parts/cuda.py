"""libbriki_cuda: the GPU backend. It opens NVIDIA's libraries when it runs, so building it takes only headers."""

import os
import sys
from pathlib import Path
from typing import Any

from SCons.Script import Action, Import, Return

Import("env")

HEADERS = ("cuda.h", "cuda_runtime_api.h", "crt/host_config.h", "nvrtc.h", "cudnn.h", "cublasLt.h", "cufft.h")


def include_folders() -> list[Path] | None:
    """The folders that hold HEADERS, from a toolkit or from NVIDIA's pip wheels; None if one is missing."""
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CONDA_PREFIX"), "/usr/local/cuda", "/usr"]
    candidates = [
        folder
        for root in filter(None, roots)
        for pattern in ("include", "targets/*/include", "include/*-linux-gnu")
        for folder in sorted(Path(root).glob(pattern))
    ]
    candidates += [folder for path in sys.path for folder in sorted(Path(path).glob("nvidia/*/include"))]
    found = [next((folder for folder in candidates if (folder / name).is_file()), None) for name in HEADERS]
    return list(dict.fromkeys(found)) if all(found) else None


def embed(target: list[Any], source: list[Any], env: Any) -> None:
    """Writes each kernel's text as a C string."""
    lines = ['#include "backends/cuda/sources.h"']
    for node in source:
        path = Path(node.abspath)
        lines.append(f"const char source_{path.stem}[] = {{{','.join(map(str, path.read_bytes()))},0}};")
    Path(target[0].abspath).write_text("\n".join(lines) + "\n")


folders = include_folders()
if folders is None or env["FOR_MACOS"]:
    Return()

env["CUDA_CFLAGS"] = [
    *env["CFLAGS"],
    *(f"-isystem{folder}" for folder in folders if not folder.is_relative_to("/usr/include")),
]
kernels = env.Command(
    "$BUILD/generated/backends/cuda/sources.c",
    env.Glob("#backends/cuda/kernels/*.cuh"),
    Action(embed, "building $TARGET"),
)
env["CUDA_OBJECTS"] = [*env.Objects(["backends/cuda/**/*.c"], CFLAGS=env["CUDA_CFLAGS"]), *env.SharedObject(kernels)]

exports = env.File("#backends/cuda/exports.map")
plugin = env.SharedLibrary(
    "$BUILD/lib/briki_cuda",
    [env["CUDA_OBJECTS"], env["BASE_OBJECTS"]],
    LINKFLAGS=[*env["LINKFLAGS"], f"-Wl,--version-script={exports.path}", *env["STAYING_LOADED"]],
)
env.Depends(plugin, exports)
env["CUDA_PLUGIN"] = plugin
env.Alias(["cuda", "library"], plugin)

# These tests reach inside the backend: to plan for a GPU that is not there, and to make the driver fail.
env["OWN_OBJECTS"] = {
    test: [env.Objects([test], CFLAGS=[*env["CUDA_CFLAGS"], "-DHAVE_CUDA"]), env["CUDA_OBJECTS"]]
    for test in ("tests/backend/cuda_planning.c", "tests/backend/cuda_opening.c")
}
