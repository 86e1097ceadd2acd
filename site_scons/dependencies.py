"""The libraries that libbriki uses, for the builds that take them in."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

LIBRARIES = ("ffi", "protobuf-c", "z")
# Where distributions keep each one's licence, under /usr/share.
LICENCES = {
    "libffi": ("doc/libffi-dev/copyright", "licenses/libffi/LICENSE"),
    "libprotobuf-c": ("doc/libprotobuf-c-dev/copyright", "licenses/protobuf-c/LICENSE"),
    "zlib": ("doc/zlib1g-dev/copyright", "licenses/zlib/LICENSE", "licenses/zlib/README"),
}


def ask_compiler(env: Any, *words: str) -> str:
    with tempfile.TemporaryDirectory() as folder:  # Zig leaves an empty a.o wherever it is asked
        return subprocess.check_output([*env["cc"].split(), *words], text=True, cwd=folder).strip()


def find_archives(env: Any, *flags: str) -> list[Any]:
    """The static forms of LIBRARIES. Empty unless all are there, since some distributions ship none."""
    folders = [f"-B{folder}" for folder in env["LIBPATH"]]
    found = [Path(ask_compiler(env, *flags, *folders, f"-print-file-name=lib{name}.a")) for name in LIBRARIES]
    usable = not env["FOR_MACOS"] and all(path.is_absolute() for path in found)
    return [env.File(str(path.resolve())) for path in found] if usable else []


def find_licences(root: Path = Path("/")) -> dict[str, Path]:
    """Those of the system at `root`, by the names that their copies get."""
    places = ((name, root / "usr/share" / place) for name, each in LICENCES.items() for place in each)
    return {f"{name}.txt": path for name, path in places if path.is_file()}
