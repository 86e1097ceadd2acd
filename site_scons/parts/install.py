"""`scons install`: the header, the libraries with their plug-ins, and the files for CMake and pkg-config.

`scons install_shared` leaves the static library out.
"""

import re
from pathlib import Path

from SCons.Script import Import

from dependencies import find_licences

Import("env")

header = env.File("#capi/briki.h")
# --install-sandbox moves only the targets that are given as text.
prefix = env.Dir("#").Dir(str(Path(env["prefix"]).expanduser())).abspath
facts = {
    "@VERSION@": re.search(r'#define BK_VERSION "(.+)"', header.get_text_contents())[1],
    "@LIBRARY@": env["LIBRARY"][0].name,
    "@SONAME@": env["SONAME_PREFIX"] + env["LIBRARY"][0].name,
}
package = {
    name: env.Substfile(f"$BUILD/package/{name}", f"#site_scons/package/{name}.in", SUBST_DICT=facts)
    for name in ("briki.pc", "briki-config.cmake", "briki-config-version.cmake")
}
notices = f"{prefix}/share/licenses/briki"
env["PLUGINS"] = [*env.get("CUDA_PLUGIN", []), *env.get("MPI_PLUGIN", [])]
shared = [
    env.Install(f"{prefix}/include", header),
    env.InstallVersionedLib(f"{prefix}/lib", env["LIBRARY"]),
    env.Install(f"{prefix}/lib", env["PLUGINS"]),
    env.Install(f"{prefix}/lib/pkgconfig", package.pop("briki.pc")),
    env.Install(f"{prefix}/lib/cmake/briki", list(package.values())),
    env.InstallAs(f"{notices}/briki.txt", "#LICENSE"),
]
env.Alias("install_shared", shared)
env.Alias("install", [shared, env.Alias("static")])
if "STATIC_LIBRARY" in env:
    env.Alias("install", env.Install(f"{prefix}/lib", env["STATIC_LIBRARY"]))
    env.Alias("install", [env.InstallAs(f"{notices}/{name}", str(path)) for name, path in find_licences().items()])
