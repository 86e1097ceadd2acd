"""The interfaces that later releases must keep. `./dev baseline` writes them to capi/baseline, and a test compares.

The C functions are in abidw's format. The rest are promises: each is an owner, such as an op, and one word about it.
"""

import importlib
import inspect
import pkgutil
import re
import subprocess
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import briki
from scripts.list_ops import Record, records

ROOT = Path(__file__).resolve().parents[1]
HEADER, LIBRARY = ROOT / "capi/briki.h", ROOT / "build/lib/libbriki.so"
FUNCTIONS, PROMISES = ROOT / "capi/baseline/functions.abi", ROOT / "capi/baseline/names.txt"

Promise = tuple[str, str]


def describe_functions(library: Path) -> str:
    """With every handle opaque, as the header shows it, and nothing of the machine that built the library."""
    dropped = "architecture", "comp-dir-path", "corpus-path", "elf-needed", "parameter-names", "show-locs"
    command = ["abidw", "--exported-interfaces-only", "--drop-private-types", "--header-file", "capi/briki.h"]
    command += ["--type-id-style", "hash", *(f"--no-{each}" for each in dropped), str(library)]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def changed_functions(baseline: Path, current: Path) -> str:
    """abidiff's report on two descriptions, which is empty if functions were only added."""
    command = ["abidiff", "--no-added-syms", "--no-default-suppression", str(baseline), str(current)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"status {done.returncode}: {done.stdout}{done.stderr}" if done.returncode else ""


def constants(header: str) -> Iterator[Promise]:
    header = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    members = [member for body in re.findall(r"\benum \{(.*?)\}", header, re.DOTALL) for member in body.split(",")]
    yield from (("constants", "".join(member.split())) for member in members)
    defined = re.findall(r"#define (BK_\w+) (\d+)", header)
    yield from (("constants", f"{name}={value}") for name, value in defined if name != "BK_ABI_VERSION")


def op_promises(op: Record) -> Iterator[str]:
    for side in ("input", "output"):
        ports = [port for port in op[f"{side}s"].split(", ") if port]
        for position, port in enumerate(ports):
            yield from (
                f"{side}{position}:{port.rstrip('~?.')}{mark}" for mark in ("", "~", "?", "...") if mark in port
            )
    for attr in op["attrs"]:
        choices = attr["choices"].split("|") if "choices" in attr else []
        default = choices[0] if choices else attr.get("default")
        yield f"{attr['name']}:{attr['type']}{'' if default is None else f'={default}'}"
        yield from (f"{attr['name']}:{choice}" for choice in choices[1:])
    # One word for all that a call must give, so that needing more is a change too.
    needed = [port.rstrip("~.") for port in op["inputs"].split(", ") if port and "?" not in port]
    yield f"needs({','.join(needed + sorted(attr['name'] for attr in op['attrs'] if attr['required']))})"


def ops(listed: Iterable[Record]) -> Iterator[Promise]:
    return ((f"op {op['name']}", word) for op in listed for word in op_promises(op))


def public_names(module: ModuleType) -> dict[str, Any]:
    """Its `__all__`, or else all that a package holds, or what a plain module defines itself."""
    named = {name: getattr(module, name) for name in getattr(module, "__all__", dir(module)) if name[0] != "_"}
    if hasattr(module, "__all__"):
        return named
    if hasattr(module, "__path__"):
        return {name: value for name, value in named.items() if not inspect.ismodule(value)}
    return {name: value for name, value in named.items() if getattr(value, "__module__", "") == module.__name__}


def own_members(kind: type) -> set[str]:
    """Without those that a public base class promises already."""
    bases = [base for base in kind.__mro__[1:] if "._" not in f"{base.__module__}.{base.__name__}"]
    return {member for member in dir(kind) if member[0] != "_"}.difference(*map(dir, bases))


def python_names(members: Callable[[type], Iterable[str]] = own_members) -> Iterator[Promise]:
    # These only divide their package's names among files.
    parts = r"\._|^briki\.(nn\.(functional|modules)|utils\.data|optim(?!\.lr_scheduler)|onnx)\."
    found = [each.name for each in pkgutil.walk_packages(briki.__path__, "briki.") if not re.search(parts, each.name)]
    found.remove("briki.torch")  # it needs PyTorch, and tests/torch holds its two names
    for module in ["briki", *(name for name in found if name != "briki.nn.modules")]:
        for name, value in public_names(importlib.import_module(module)).items():
            yield f"python {module}", name
            if inspect.isclass(value):
                yield from ((f"python {module}.{name}", member) for member in members(value))


def julia_names(sources: Iterable[str]) -> Iterator[Promise]:
    for source in sources:
        for names in re.findall(r"^\s*(?:export|public) ((?:.*,\s*\n)*.*)", re.sub("#.*", "", source), re.MULTILINE):
            yield from (("julia Briki", name.strip()) for name in names.split(","))


def julia_sources() -> list[str]:
    return [path.read_text() for path in (ROOT / "julia/src").rglob("*.jl")]


def current_promises(members: Callable[[type], Iterable[str]] = own_members) -> set[Promise]:
    """`members` lists those of a class. One that has moved to a base class is still kept, which `dir` shows."""
    return {*constants(HEADER.read_text()), *ops(records()), *python_names(members), *julia_names(julia_sources())}


def recorded_promises() -> set[Promise]:
    lines = (line.partition(": ") for line in PROMISES.read_text().splitlines())
    return {(owner, word) for owner, _, words in lines for word in words.split()}


def main() -> None:
    still_kept = recorded_promises() & current_promises(dir)  # with members that have moved to a base class
    promises, lines = sorted(current_promises() | still_kept), []
    for owner in dict(promises):
        words, start = " ".join(word for each, word in promises if each == owner), f"{owner}: "
        wrapped = textwrap.wrap(words, 120 - len(start), break_long_words=False, break_on_hyphens=False)
        lines += [start + line for line in wrapped]
    PROMISES.write_text("\n".join(lines) + "\n")
    FUNCTIONS.write_text(describe_functions(LIBRARY))


if __name__ == "__main__":
    main()
