"""The compiler, its flags, and the build's options."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from SCons.Script import BoolVariable, Environment, Help, Variables

WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wshadow", "-Wstrict-prototypes", "-Wno-missing-field-initializers"]
COUNTING = ["--coverage", "-fprofile-update=atomic", "-O0"]


def objects(env: Any, patterns: Iterable[str], suffix: str = "", **overrides: Any) -> list[Any]:
    """Compiles the sources that match `patterns`, which start at the repository's root."""
    root = Path(env.Dir("#").abspath)
    sources = sorted(path.relative_to(root) for pattern in patterns for path in root.glob(pattern))
    built = []
    for source in sources:
        counting = COUNTING if env["coverage"] and source.parts[0] in ("capi", "core") else []
        target = f"$BUILD/obj/{source.with_suffix('')}{suffix}.os"
        built += env.SharedObject(target, f"#{source}", CCFLAGS=[*env["CCFLAGS"], *counting], **overrides)
    return built


def make_environment(arguments: Mapping[str, str]) -> Any:
    options = Variables(args=dict(arguments))
    options.Add("build", "the folder for everything built", "build")
    options.Add("cc", "the C compiler, which may be a cross compiler", os.environ.get("CC", "cc"))
    options.Add("sanitize", "a value for -fsanitize", "")
    options.Add(BoolVariable("coverage", "count the lines of capi and core that run", False))
    options.Add("isas", "the instruction sets to build CPU kernels for, parted by commas (default: all)", "")
    options.Add("prefix", "where `scons install` puts the library", "/usr/local")
    tools = ["gcc", "gnulink", "install", "textfile", "compilation_db"]
    env = Environment(variables=options, tools=tools, ENV=dict(os.environ))
    Help(options.GenerateHelpText(env))

    env["BUILD"] = env.Dir("#").Dir(env["build"])
    env.SConsignFile(env["BUILD"].File("signatures").abspath)
    env.Decider("content-timestamp")
    env.Replace(CC=env["cc"], LINK=env["cc"], SHCC=f"ccache {env['cc']}" if shutil.which("ccache") else env["cc"])
    env.Append(
        CPPPATH=["#"],
        CPPDEFINES=["_GNU_SOURCE"],
        CFLAGS=["-std=c11", "-O2", "-g1", "-pthread", "-fvisibility=hidden", "-fno-math-errno", *WARNINGS],
        LINKFLAGS=["-pthread"],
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
