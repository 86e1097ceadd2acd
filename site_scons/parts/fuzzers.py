"""libFuzzer programs from tests/fuzz. Clang instruments the code that handles a file's contents, and no kernel."""

from pathlib import Path
from typing import Any

from SCons.Script import Import

Import("env")

CORE_PARTS = ("io", "launch", "layers", "onnx", "ops", "plan", "tensor")
INSTRUMENTED = ("base/", "capi/", "core/context.c", *(f"core/{part}/" for part in CORE_PARTS), "tests/fuzz/")
SANITIZERS = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]


def for_fuzzing(plain: Any) -> Any:
    source, own = plain.sources[0], plain.get_build_env()
    if not source.path.startswith(INSTRUMENTED):
        return plain
    target = f"$BUILD/obj/{Path(source.path).with_suffix('')}_fuzz.os"
    flags = [*own["CFLAGS"], *SANITIZERS, "-O1", "-Wno-error", "-DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION"]
    return env.SharedObject(target, source, SHCC="clang", CFLAGS=flags, CPPPATH=own["CPPPATH"])


parts = env.Flatten([env["BASE_OBJECTS"], env["BACKEND_OBJECTS"], env["CORE_OBJECTS"]])
library = [for_fuzzing(each) for each in parts]
for harness in env.Objects(["tests/fuzz/*.c"]):
    name = Path(harness.name).stem
    program = env.Program(
        f"$BUILD/fuzz/{name}",
        [for_fuzzing(harness), library],
        LINK="clang",
        LINKFLAGS=[*env["LINKFLAGS"], *SANITIZERS],
        LIBS=[*env["LIBRARY"][0].get_build_env()["LIBS"], "cjson"],
    )
    env.Alias(f"fuzz/{name}", program)
