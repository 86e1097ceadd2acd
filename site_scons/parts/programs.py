"""The C tests, benchmarks and examples. Each has an alias, such as `backend/conv`, `bench/gemm` or `examples/lenet`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from SCons.Script import Import

Import("env")

root = Path(env.Dir("#").abspath)


def programs(
    pattern: str, folder: str, group: str, linked: list[Any], includes: Iterable[str] = (), **overrides: Any
) -> None:
    """Builds each source that matches `pattern` into a program of its own, in `folder`."""
    for source in sorted(root.glob(pattern)):
        name = str(source.relative_to(root))
        objects = env.get("OWN_OBJECTS", {}).get(name) or env.Objects([name], CPPPATH=[*env["CPPPATH"], *includes])
        program = env.Program(f"$BUILD/{folder}/{source.stem}", [objects, linked], **overrides)
        env.Alias([group, f"{Path(folder).name}/{source.stem}"], program)


def finding_library(path: str, *libraries: str) -> dict[str, Any]:
    """Links against libbriki, which is at `path` from the program."""
    origin = env.Literal(f"{env['ORIGIN']}/{path}")
    return {"LIBS": [env["LIBRARY"], *libraries, *env["LIBS"]], "RPATH": [origin]}


# These reach below the C API, so they link the backends themselves.
backends = [env.Objects(["tests/backend/harness/*.c"]), env["BASE_OBJECTS"], env["BACKEND_OBJECTS"]]
programs("tests/backend/*.c", "tests/backend", "tests", [backends, env.Objects(["tests/backend/cuda/*.c"])])
programs("tests/bench/*.c", "tests/bench", "benchmarks", backends)

subjects = {source.parent.name for source in root.glob("tests/*/*.c")} - {"backend", "bench", "fixtures", "fuzz"}
for subject in sorted(subjects):
    programs(f"tests/{subject}/*.c", f"tests/{subject}", "tests", [], **finding_library("../../lib"))
programs("capi/examples/*.c", "examples", "examples", [], ["#capi"], **finding_library("../lib", "z"))
