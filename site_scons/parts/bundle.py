"""`scons bundle`: the libraries as the wheel and Julia's tarball hold them: stripped, and with what they use inside.

With `sysroot`, they run on any system whose glibc is as new as the one there.
"""

import functools
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from SCons.Script import Action, Import

from dependencies import LIBRARIES, ask_compiler, find_archives, find_licences

Import("env")

sysroot = env["sysroot"] and Path(env["sysroot"]).resolve()
# GCC searches the system's own folder of libraries before a sysroot's, unless -B names that.
linking = [f"--sysroot={sysroot}", f"-B{sysroot}/usr/lib64"] if sysroot else []
system_headers = ["/usr/include", f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}"]
compiling = [f"--sysroot={sysroot}", *(f"-idirafter{folder}" for folder in system_headers)]
archives = find_archives(env, *linking)


def mpi_library() -> str:
    """The name by which the loader knows the MPI that the plug-in is for."""
    mpi = env["MPI_PLUGIN"][0].get_build_env()
    path = ask_compiler(env, *(f"-B{folder}" for folder in mpi["LIBPATH"]), f"-print-file-name=lib{mpi['LIBS'][0]}.so")
    return re.search(r"SONAME +(\S+)", subprocess.check_output(["objdump", "-p", path], text=True))[1]


@functools.cache
def for_sysroot(plain: Any) -> Any:
    """Newer headers would call newer functions. The kernels call none that has changed, and take long to compile."""
    source, own = plain.sources[0], plain.get_build_env()
    if source.path.startswith("backends/cpu/kernels/"):
        return plain
    kept = {name: own[name] for name in ("CFLAGS", "CPPPATH", "CPPDEFINES")}
    if source.path == "core/distributed/communicator.c" and "MPI_PLUGIN" in env:
        kept["CPPDEFINES"] = [*own["CPPDEFINES"], ("MPI_LIBRARY", f'\\"{mpi_library()}\\"')]
    elif sysroot == Path("/"):
        return plain
    target = plain.dir.File(f"{Path(plain.name).stem}_sysroot.os")
    return env.SharedObject(target, source, CCFLAGS=[*env["CCFLAGS"], *compiling], **kept)


def relinked(library: Any, *used: Any, is_complete: bool = True) -> Any:
    flags = [*library.get_build_env()["LINKFLAGS"], *linking, f"-Wl,-soname,{library.name}"]
    linked = env.SharedLibrary(
        f"$BUILD/obj/bundle/{library.name.partition('.')[0]}",
        [for_sysroot(each) for each in library.sources],
        LINKFLAGS=[*flags, "-Wl,--no-undefined"] if is_complete else flags,
        LIBS=[*used, *env["LIBS"]],
    )
    return env.Depends(linked, library.depends)


def gather(target: list[Any], source: list[Any], env: Any) -> None:
    folder = Path(target[0].abspath)
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "licenses").mkdir(parents=True)
    for built in source:
        subprocess.run(["strip", "-S", "-o", folder / re.sub(r"\.\d+", "", built.name), built.abspath], check=True)
    for name, path in (find_licences() | (find_licences(sysroot) if sysroot else {})).items():
        shutil.copyfile(path, folder / "licenses" / name)


if sysroot:
    libraries = [
        relinked(env["LIBRARY"][0], *(archives or LIBRARIES)),
        *(relinked(plugin) for plugin in env.get("CUDA_PLUGIN", [])),
        *(relinked(plugin, is_complete=False) for plugin in env.get("MPI_PLUGIN", [])),  # see MPI_LIBRARY
    ]
else:
    libraries = [relinked(env["LIBRARY"][0], *archives) if archives else env["LIBRARY"], env["PLUGINS"]]
folder = env.Command(env.Dir("$BUILD/bundle"), libraries, Action(gather, "building $TARGET"))
env.Alias("bundle", env.AlwaysBuild(folder))
