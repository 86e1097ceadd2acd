"""The compiler, its flags, and the build's options."""

import os
import platform
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from SCons.Script import BoolVariable, Environment, Help, Variables

from dependencies import ask_compiler

WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wshadow", "-Wstrict-prototypes", "-Wno-missing-field-initializers"]
COUNTING = ["--coverage", "-fprofile-update=atomic", "-O0"]


def objects(env: Any, patterns: Iterable[str], suffix: str = "", **overrides: Any) -> list[Any]:
    """Compiles the sources that match `patterns`, which start at the repository's root."""
    root = Path(env.Dir("#").abspath)
    sources = sorted(path.relative_to(root) for pattern in patterns for path in root.glob(pattern))
    built = []
    for source in sources:
        counting = COUNTING if env["coverage"] and source.parts[0] in ("capi", "core") else []
        target = f"$BUILD/obj/{source.with_suffix('')}{suffix}"
        built += env.SharedObject(target, f"#{source}", CCFLAGS=[*env["CCFLAGS"], *counting], **overrides)
    return built


def describe_target(env: Any) -> None:
    """Notes what the compiler builds for, and chooses that system's way to link."""
    triple = ask_compiler(env, "-dumpmachine").replace("arm64", "aarch64")
    env["MACHINE"] = triple.partition("-")[0]
    env["FOR_MACOS"] = "darwin" in triple or "macos" in triple
    host = platform.machine().replace("arm64", "aarch64"), platform.system() == "Darwin"
    env["IS_CROSS"] = (env["MACHINE"], env["FOR_MACOS"]) != host
    if env["FOR_MACOS"]:
        env.Tool("applelink")
        env.Replace(SHLIBSUFFIX=".dylib", SONAME_PREFIX="@rpath/", ORIGIN="@loader_path", STAYING_LOADED=[])
        env.Replace(APPLELINK_CURRENT_VERSION="1.0.0", APPLELINK_COMPATIBILITY_VERSION="1.0.0")
        env.Replace(SHOBJSUFFIX=".o")  # Zig's linker knows objects by this ending
        env.Replace(__RPATH="${_concat('-Wl,-rpath,', RPATH, '', __env__)}")
    else:
        env.Tool("gnulink")
        # Threads, and the handlers for fork and exit, outlive any dlclose. base/platform.c has macOS's way.
        env.Replace(SONAME_PREFIX="", ORIGIN="\\$$ORIGIN", STAYING_LOADED=["-Wl,-z,nodelete"])


def make_environment(arguments: Mapping[str, str]) -> Any:
    options = Variables(args=dict(arguments))
    options.Add("build", "the folder for everything built", "build")
    options.Add("cc", "the C compiler, which may be a cross compiler", os.environ.get("CC", "cc"))
    options.Add("dependencies", "more prefixes that hold libffi, protobuf-c or zlib, parted by commas", "")
    options.Add("sanitize", "a value for -fsanitize", "")
    options.Add(BoolVariable("coverage", "count the lines of capi and core that run", False))
    options.Add("isas", "the instruction sets to build CPU kernels for, parted by commas (default: all)", "")
    options.Add("prefix", "where `scons install` puts the library", "/usr/local")
    options.Add("sysroot", "an older glibc, which `scons bundle` builds for", os.environ.get("BRIKI_SYSROOT", ""))
    tools = ["gcc", "install", "textfile", "compilation_db"]
    env = Environment(variables=options, tools=tools, ENV=dict(os.environ))
    Help(options.GenerateHelpText(env))

    env["BUILD"] = env.Dir("#").Dir(env["build"])
    env.SConsignFile(env["BUILD"].File("signatures").abspath)
    env.Decider("content-timestamp")
    describe_target(env)
    # SCons ignores what stands between $( and $), so installing ccache rebuilds nothing.
    env.Replace(CC=env["cc"], LINK=env["cc"], SHCC="$( ccache $) $CC" if shutil.which("ccache") else "$CC")
    prefixes = [Path(each).resolve() for each in env["dependencies"].split(",") if each]
    env.Append(
        CPPPATH=["#"],
        CPPDEFINES=["_GNU_SOURCE"],
        CFLAGS=["-std=c11", "-O2", "-g1", "-pthread", "-fvisibility=hidden", "-fno-math-errno", *WARNINGS],
        CCFLAGS=[f"-isystem{prefix}/include" for prefix in prefixes],
        LINKFLAGS=["-pthread"],
        LIBPATH=[f"{prefix}/lib" for prefix in prefixes],
        LIBS=["m", "dl"],
    )
    if env["sanitize"]:
        flags = [f"-fsanitize={env['sanitize']}"]
        # The checks that a sanitizer inserts make GCC warn of paths that only they create.
        env.Append(CFLAGS=[*flags, "-fno-omit-frame-pointer", "-Wno-error"], LINKFLAGS=flags)
    if env["coverage"]:
        env.Append(LINKFLAGS=["--coverage"])
    for action in ("CC", "SHCC", "LINK", "SHLINK"):
        env[f"{action}COMSTR"] = "building $TARGET"
    env.Alias("compile_commands", env.CompilationDatabase("$BUILD/compile_commands.json"))
    env.AddMethod(objects, "Objects")
    return env
