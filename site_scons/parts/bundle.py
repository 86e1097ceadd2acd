"""`scons bundle`: the libraries as the wheel holds them, stripped, and with the small ones that libbriki needs."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from SCons.Script import Import

Import("env")

EVERYWHERE = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|z)\.so|ld-linux")


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def copy_notice(name: str, folder: Path) -> None:
    """The licence of a library, from where distributions keep it."""
    stem = name.partition(".so")[0]
    places = [f"doc/{stem}{ending}/copyright" for ending in ("[0-9]*", "-dev")]
    places += [f"licenses/{stem}/*", f"licenses/{stem.removeprefix('lib')}/*"]
    for notice in (each for place in places for each in Path("/usr/share").glob(place)):
        (folder / "licenses").mkdir(exist_ok=True)
        shutil.copyfile(notice, folder / "licenses" / f"{stem}.txt")


def adopt_needs(library: Path) -> None:
    """The copies get names of their own, so that the process's other libraries never get them by mistake."""
    places = dict(re.findall(r"(\S+) => (/.*) \(0x", output("ldd", library)))
    for name in output("patchelf", "--print-needed", library).split():
        if not EVERYWHERE.match(name):
            copy = shutil.copyfile(places[name], library.with_name(name.replace(".so", "-briki.so")))
            output("patchelf", "--set-soname", copy.name, copy)
            output("patchelf", "--replace-needed", name, copy.name, library)
            copy_notice(name, library.parent)
    output("patchelf", "--set-rpath", "$ORIGIN", library)


def bundle(target: list[Any], source: list[Any], env: Any) -> None:
    folder = Path(target[0].abspath)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for built in source:
        output("strip", "-S", "-o", folder / re.sub(r"\.\d+", "", built.name), built.abspath)
    if env["PLATFORM"] == "posix":
        adopt_needs(folder / "libbriki.so")


folder = env.Command(env.Dir("$BUILD/bundle"), [env["LIBRARY"], env["PLUGINS"]], env.Action(bundle, "building $TARGET"))
env.Alias("bundle", env.AlwaysBuild(folder))
