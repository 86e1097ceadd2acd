"""Checks that the library's C code depends only on what lies below it. The argument is the repository's root."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom. A path is on the floor whose prefix of it is the longest. Prefixes that share a floor may not use
# each other.
FLOORS = [
    ["capi/briki.h"],  # the public types and error codes, which all floors use
    ["base/"],
    ["backends/"],  # the interface, in the headers of that folder itself
    ["backends/common/"],
    ["backends/reference/", "backends/cpu/", "backends/cuda/", "backends/mpi/"],
    ["core/"],
    ["core/tensor/"],
    ["core/launch/"],
    ["core/formula/"],
    ["core/autograd/"],
    ["core/ops/"],
    ["core/graph/"],
    ["core/plan/"],
    ["core/layers/"],
    ["core/optim/"],
    ["core/io/"],
    ["core/onnx/"],
    ["core/distributed/"],
    ["core/foreign/"],
    ["capi/"],
]
HEIGHTS = {prefix: height for height, floor in enumerate(FLOORS) for prefix in floor}
# Only the interface leads into a backend.
SEALED = ("backends/common/", "backends/reference/", "backends/cpu/", "backends/cuda/", "backends/mpi/")
INTERFACES = ("capi/briki.h", "backends/")  # they declare what higher floors define

INCLUDE = re.compile(r'^#\s*include\s*["<](.+)[">]', re.MULTILINE)
COMMENT_OR_STRING = re.compile(r'//.*|/\*(?s:.*?)\*/|"(?:\\.|[^"\\\n])*"')
FUNCTION = re.compile(r"^(\w[\w *]*?)\b(\w+)\([^;{]*\)\s*\{", re.MULTILINE)
DECLARATION = re.compile(r"^\s*(?!static\b|return\b|else\b)\w[\w *]*[ *](\w+)\([^;{]*\);", re.MULTILINE)


def part_of(path: str) -> str:
    return max((prefix for prefix in HEIGHTS if path.startswith(prefix)), key=len, default="")


def may_use(user: str, used: str) -> bool:
    if used in SEALED and not user.startswith("backends/"):
        return False
    return user == used or HEIGHTS[used] < HEIGHTS[user]


def faults(sources: dict[str, str]) -> Iterator[str]:
    """Yields a line for each fault in the texts, which are given by path."""
    code = {path: COMMENT_OR_STRING.sub("", text) for path, text in sources.items()}
    homes: dict[str, set[str]] = {}
    for path, text in code.items():
        for qualifiers, name in FUNCTION.findall(text):
            if "static" not in qualifiers:
                homes.setdefault(name, set()).add(part_of(path))
    for path, text in sources.items():
        part = part_of(path)
        if part in ("core/", "backends/") and path.count("/") > 1:
            yield f"{path}: its folder is on no floor. Give it one in scripts/floors.py"
        for header in INCLUDE.findall(text):
            if ".." in header or (part_of(header) and not may_use(part, part_of(header))):
                yield f"{path}: includes {header}, which is not below it"
        for name in DECLARATION.findall(code[path]) if part not in INTERFACES else []:
            if name in homes and not any(may_use(part, home) for home in homes[name]):
                yield f"{path}: declares {name}, which is defined in {min(homes[name])} and so not below it"


def read_sources(root: Path) -> dict[str, str]:
    paths = sorted(path for top in ("base", "backends", "core", "capi") for path in (root / top).rglob("*.[ch]"))
    return {path.relative_to(root).as_posix(): path.read_text() for path in paths}


if __name__ == "__main__":
    sys.exit("\n".join(faults(read_sources(Path(sys.argv[1])))) or None)
