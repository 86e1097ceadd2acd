"""`scons install`: the header, the library with its plug-ins, and a pkg-config file."""

import re
from pathlib import Path
from typing import Any

from SCons.Script import Import

Import("env")

PKG_CONFIG = """\
prefix=${{pcfiledir}}/../..
includedir=${{prefix}}/include
libdir=${{prefix}}/lib

Name: briki
Description: A neural-network runtime
Version: {version}
Cflags: -I${{includedir}}
Libs: -L${{libdir}} -lbriki
"""


def describe(target: list[Any], source: list[Any], env: Any) -> None:
    version = re.search(r'#define BK_VERSION "(.+)"', source[0].get_text_contents())[1]
    Path(target[0].abspath).write_text(PKG_CONFIG.format(version=version))


header, prefix = env.File("#capi/briki.h"), env.Dir("#").Dir(str(Path(env["prefix"]).expanduser()))
description = env.Command("$BUILD/briki.pc", header, env.Action(describe, "building $TARGET"))
env["PLUGINS"] = [*env.get("CUDA_PLUGIN", []), *env.get("MPI_PLUGIN", [])]
env.Alias(
    "install",
    [
        env.Install(prefix.Dir("include"), header),
        env.InstallVersionedLib(prefix.Dir("lib"), env["LIBRARY"]),
        env.Install(prefix.Dir("lib"), env["PLUGINS"]),
        env.Install(prefix.Dir("lib/pkgconfig"), description),
    ],
)
