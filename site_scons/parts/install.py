"""`scons install`: the header, the libraries with their plug-ins, and the files for CMake and pkg-config.

`scons install_shared` leaves the static library out.
"""

import re
from pathlib import Path

from SCons.Script import Import

from dependencies import find_licences

Import("env")

header, prefix = env.File("#capi/briki.h"), env.Dir("#").Dir(str(Path(env["prefix"]).expanduser()))
facts = {
    "@VERSION@": re.search(r'#define BK_VERSION "(.+)"', header.get_text_contents())[1],
    "@LIBRARY@": env["LIBRARY"][0].name,
    "@SONAME@": env["SONAME_PREFIX"] + env["LIBRARY"][0].name,
}
package = {
    name: env.Substfile(f"$BUILD/package/{name}", f"#site_scons/package/{name}.in", SUBST_DICT=facts)
    for name in ("briki.pc", "briki-config.cmake", "briki-config-version.cmake")
}
notices = prefix.Dir("share/licenses/briki")
env["PLUGINS"] = [*env.get("CUDA_PLUGIN", []), *env.get("MPI_PLUGIN", [])]
shared = [
    env.Install(prefix.Dir("include"), header),
    env.InstallVersionedLib(prefix.Dir("lib"), env["LIBRARY"]),
    env.Install(prefix.Dir("lib"), env["PLUGINS"]),
    env.Install(prefix.Dir("lib/pkgconfig"), package.pop("briki.pc")),
    env.Install(prefix.Dir("lib/cmake/briki"), list(package.values())),
    env.InstallAs(notices.File("briki.txt"), "#LICENSE"),
]
env.Alias("install_shared", shared)
env.Alias("install", [shared, env.Alias("static")])
if "STATIC_LIBRARY" in env:
    env.Alias("install", env.Install(prefix.Dir("lib"), env["STATIC_LIBRARY"]))
    env.Alias("install", [env.InstallAs(notices.File(name), str(path)) for name, path in find_licences().items()])
